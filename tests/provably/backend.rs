//! A double of the hosted Provably backend. It reads real rows with the login that it is given, and refuses any
//! request that departs from the protocol. Its proofs are only status words.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use serde_json::{Value, json};
use tokio::sync::{Mutex, MutexGuard};
use tokio_postgres::{Client, SimpleQueryMessage};

use crate::support::postgres::connect;
use crate::support::{Seen, Server};

pub(super) const ORG: &str = "0a000000-0000-4000-8000-000000000000";
pub(super) const API_KEY: &str = "account-key-0001";
pub(super) const TOKEN: &str = "access-token-0001";
pub(super) const INTEGRATION_KEY: &str = "integration-key-0001";
pub(super) const MIDDLEWARE: &str = "01000000-0000-4000-8000-000000000000";
pub(super) const TABLE: &str = "04000000-0000-4000-8000-000000000000";
pub(super) const COLLECTION: &str = "05000000-0000-4000-8000-000000000000";
const DATABASE: &str = "02000000-0000-4000-8000-000000000000";
const SCHEMA: &str = "03000000-0000-4000-8000-000000000000";

/// What is to go wrong.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Trouble {
    #[default]
    None,
    Down,
    EveryThirdRequest,
    Preprocessing,
    Proof,
    Verification,
    NeverProves,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) trouble: Trouble,
    /// The requests that it refused.
    pub(super) departures: Vec<String>,
    has_middleware: bool,
    /// Its name, a connection, and the columns of `intercepts` as they were when it was registered.
    database: Option<(String, Client, Vec<String>)>,
    collection: Option<Value>,
    /// How often the latest job has been polled.
    job: Option<usize>,
    /// The table as of that job.
    rows: Vec<Vec<Option<String>>>,
    queries: HashMap<String, Query>,
}

struct Query {
    rows: Vec<Vec<Option<String>>>,
    polls: usize,
    verifying: Option<usize>,
}

pub(super) struct Backend {
    pub(super) server: Server,
    state: Arc<Mutex<State>>,
}

impl Backend {
    pub(super) async fn start() -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        let server = Server::start_async(move |seen| {
            let state = shared.clone();
            async move {
                let mut state = state.lock().await;
                let (status, body) = state.answer(&seen).await.unwrap_or_else(|| {
                    state
                        .departures
                        .push(format!("{} {} {:?}", seen.method, seen.uri, seen.body));
                    (
                        400,
                        json!({"description": "this departs from the protocol"}),
                    )
                });
                (StatusCode::from_u16(status).unwrap(), Json(body))
            }
        });
        Self {
            server: server.await,
            state,
        }
    }

    pub(super) async fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().await
    }
}

fn numbered(kind: u8, number: usize) -> String {
    format!("{kind:02}000000-0000-4000-8000-{number:012}")
}

async fn select(client: &Client, statement: &str) -> Vec<Vec<Option<String>>> {
    let cells = |message: SimpleQueryMessage| match message {
        SimpleQueryMessage::Row(row) => Some(
            (0..row.len())
                .map(|index| row.get(index).map(Into::into))
                .collect(),
        ),
        _ => None,
    };
    client
        .simple_query(statement)
        .await
        .unwrap()
        .into_iter()
        .filter_map(cells)
        .collect()
}

impl State {
    /// Leaves a query record as the SDK for Python does when it builds a payload: proved, and not yet verified.
    pub(super) async fn prove_as_the_sdk(&mut self, call_ref: &str) -> String {
        let statement = format!("SELECT * FROM intercepts WHERE call_ref = '{call_ref}'");
        let query = Query {
            rows: select(&self.database.as_ref().unwrap().1, &statement).await,
            polls: 3,
            verifying: None,
        };
        let id = numbered(9, self.queries.len());
        self.queries.insert(id.clone(), query);
        id
    }

    /// `None` for a departure.
    async fn answer(&mut self, seen: &Seen) -> Option<(u16, Value)> {
        if self.trouble == Trouble::Down
            || self.trouble == Trouble::EveryThirdRequest && seen.number.is_multiple_of(3)
        {
            return Some((503, json!({"description": "overloaded"})));
        }
        let is_integration = match (seen.header("x-api-key"), seen.header("authorization")) {
            (Some(INTEGRATION_KEY), None) => true,
            (Some(API_KEY), None) => false,
            (None, Some(header)) if header.strip_prefix("Bearer ") == Some(TOKEN) => false,
            (key, _) => {
                return Some((
                    401,
                    json!({"description": format!("unknown key {}", key.unwrap_or_default())}),
                ));
            }
        };
        (seen.header("content-type") == Some("application/json") && seen.uri.query().is_none())
            .then_some(())?;
        let path = seen
            .uri
            .path()
            .strip_prefix(&format!("/api/v1/organizations/{ORG}/"))?;
        let body = match seen.method.as_str() {
            "GET" if seen.body.is_empty() => None,
            "POST" => Some(serde_json::from_slice::<Value>(&seen.body).ok()?),
            _ => return None,
        };
        let reply = match (&path.split('/').collect::<Vec<_>>()[..], body) {
            (["queries", id, rest @ ..], body) => self.query(id, rest, body, is_integration)?,
            _ if is_integration => return None,
            (["middlewares", MIDDLEWARE, "tables", TABLE, "preprocess"], None)
                if self.job.is_none() =>
            {
                return Some((404, json!({})));
            }
            (["middlewares", MIDDLEWARE, "tables", TABLE, "preprocess"], body) => {
                self.preprocess(body).await?
            }
            (["middlewares", MIDDLEWARE, "query"], Some(body)) => self.prove(&body)?,
            (path, body) => self.bootstrap(path, body).await?,
        };
        Some((200, reply))
    }

    async fn bootstrap(&mut self, path: &[&str], body: Option<Value>) -> Option<Value> {
        let columns = self
            .database
            .iter()
            .flat_map(|(.., columns)| 0..columns.len());
        let columns: Vec<_> = columns
            .map(|number| json!({"id": numbered(6, number)}))
            .collect();
        let database = self.database.as_ref().map(|(name, ..)| name.clone());
        Some(match (path, body) {
            (["middlewares"], None) => {
                let own = self
                    .has_middleware
                    .then(|| json!({"id": MIDDLEWARE, "name": "Provably Middleware"}));
                [json!({"id": numbered(1, 9), "name": "Another"})]
                    .into_iter()
                    .chain(own)
                    .collect()
            }
            (["middlewares", "provably"], Some(body))
                if body == json!({}) && !self.has_middleware =>
            {
                self.has_middleware = true;
                json!({"id": MIDDLEWARE})
            }
            _ if !self.has_middleware => return None,
            (["middlewares", MIDDLEWARE, "databases"], None) => database
                .iter()
                .map(|name| json!({"id": DATABASE, "name": name}))
                .collect(),
            (["middlewares", MIDDLEWARE, "databases"], Some(body)) if database.is_none() => {
                (body.as_object()?.len() == 5 && body["provider"] == "postgresql").then_some(())?;
                let [name, user, password, uri] =
                    ["name", "username", "password", "uri"].map(|key| body[key].as_str());
                let client = connect(&format!(
                    "postgres://{}:{}@{}/{}",
                    user?, password?, uri?, name?
                ))
                .await;
                let scan = "SELECT column_name FROM information_schema.columns
                            WHERE table_name = 'intercepts' ORDER BY ordinal_position";
                let columns = select(&client, scan)
                    .await
                    .into_iter()
                    .flatten()
                    .flatten()
                    .collect();
                self.database = Some((name?.into(), client, columns));
                json!({"id": DATABASE})
            }
            (["data"], None) => {
                let tables = if columns.is_empty() {
                    json!([])
                } else {
                    json!([{"id": TABLE, "name": "intercepts"}])
                };
                let database = database.map(
                    |name| json!({"name": name, "schemas": [{"id": SCHEMA, "tables": tables}]}),
                );
                json!({"middlewares": [{"id": MIDDLEWARE, "databases": Vec::from_iter(database)}]})
            }
            (
                [
                    "middlewares",
                    MIDDLEWARE,
                    "databases",
                    DATABASE,
                    "schemas",
                    SCHEMA,
                    "tables",
                    TABLE,
                    "columns",
                ],
                None,
            ) => columns.into(),
            (["collections"], None) => self
                .collection
                .iter()
                .map(|name| json!({"id": COLLECTION, "name": name}))
                .collect(),
            (["collections"], Some(body)) if self.collection.is_none() => {
                let expected = json!({
                    "name": body["name"].as_str()?, "publicity_status": "private", "middleware_id": MIDDLEWARE,
                    "database_id": DATABASE, "schema_id": SCHEMA, "table_id": TABLE, "enabled_columns": columns,
                    "is_descriptions_generated": false, "entities": [], "integrations": [], "query_price": 0,
                    "is_general_sql_queries_enabled": true,
                });
                self.collection = Some((body == expected).then(|| body["name"].clone())?);
                json!({"id": COLLECTION})
            }
            (["integrations", "ensure"], Some(body)) if self.collection.is_some() => {
                let expected = json!({
                    "name": "intercepts", "description": "intercepts", "type": "agent", "role": "developer",
                    "is_enabled": true, "collections": [COLLECTION],
                });
                (body == expected)
                    .then(|| json!({"id": numbered(7, 0), "api_key": INTEGRATION_KEY}))?
            }
            _ => return None,
        })
    }

    fn is_preprocessing(&self) -> bool {
        self.job.is_some_and(|polls| polls < 3)
    }

    async fn preprocess(&mut self, body: Option<Value>) -> Option<Value> {
        if let Some(body) = body {
            (body == json!({"force": true}) && !self.is_preprocessing()).then_some(())?;
            self.job = Some(0);
            self.rows = select(&self.database.as_ref()?.1, "SELECT * FROM intercepts").await;
            return Some(json!({"id": numbered(8, 0)}));
        }
        self.job = Some(self.job? + 1);
        Some(match self.job? {
            1 => json!({"status": "pending"}),
            2 => json!({"status": "processing"}),
            _ if self.trouble == Trouble::Preprocessing => {
                json!({"status": "error", "status_detail": "out of memory"})
            }
            _ => json!({"status": "completed"}),
        })
    }

    fn prove(&mut self, body: &Value) -> Option<Value> {
        let query = body["query"].as_str()?;
        let expected = json!({"query": query, "require_proof": true, "collection_id": COLLECTION});
        (*body == expected && self.job.is_some() && !self.is_preprocessing()).then_some(())?;
        let call_ref = query
            .strip_prefix("SELECT * FROM intercepts WHERE call_ref = '")?
            .strip_suffix('\'')?;
        (call_ref.split('-').map(str::len).eq([8, 4, 4, 4, 12])).then_some(())?;
        let column = self
            .database
            .as_ref()?
            .2
            .iter()
            .position(|name| name == "call_ref")?;
        let rows = self
            .rows
            .iter()
            .filter(|row| row[column].as_deref() == Some(call_ref))
            .cloned()
            .collect();
        let id = numbered(9, self.queries.len());
        self.queries.insert(
            id.clone(),
            Query {
                rows,
                polls: 0,
                verifying: None,
            },
        );
        Some(json!({"query_id": id}))
    }

    fn query(
        &mut self,
        id: &str,
        rest: &[&str],
        body: Option<Value>,
        is_integration: bool,
    ) -> Option<Value> {
        let query = self.queries.get_mut(id)?;
        match (rest, body) {
            (["verify"], Some(body)) if body == json!({}) && is_integration && query.polls >= 3 => {
                query.verifying = Some(0);
                return Some(json!({}));
            }
            ([], None) if is_integration == query.verifying.is_some() => {}
            _ => return None,
        }
        (query.polls, query.verifying) = (query.polls + 1, query.verifying.map(|polls| polls + 1));
        let status = match self.trouble {
            _ if query.polls == 1 => return Some(json!({"proof": null})),
            _ if query.polls == 2 => "Pending",
            Trouble::NeverProves => "Pending",
            Trouble::Proof => "Failed",
            _ => "Completed",
        };
        let verification = match query.verifying {
            None => "Unverified",
            Some(1) => "Verifying",
            _ if self.trouble == Trouble::Verification => "Failed",
            _ => "Verified",
        };
        let columns: Vec<_> = self
            .database
            .as_ref()?
            .2
            .iter()
            .map(|name| json!({"name": name}))
            .collect();
        Some(json!({
            "result": {"type": "resultset", "value": {"columns": columns, "rows": query.rows}},
            "proof": {
                "id": id, "status": status, "verification_status": verification,
                "execution_time_ms": 31, "verification_time_ms": (verification == "Verified").then_some(88),
            },
        }))
    }
}
