//! Registers the database with the backend, and finds that registration again.

use serde::Deserialize;
use serde_json::json;
use uuid::Uuid;

use super::tables::INTERCEPTS;
use super::{Credential, Provably, ProvablyError};
use crate::ConfigError;
use crate::journal::PostgresUrl;

const MIDDLEWARE: &str = "Provably Middleware";

/// What proving needs to know of the registration.
pub(super) struct Setup {
    pub(super) middleware: Uuid,
    pub(super) table: Uuid,
    pub(super) collection: Uuid,
    pub(super) integration: Credential,
}

impl Setup {
    /// The ids that SourceryKit keeps in a project's `.env`, if all are there.
    pub(super) fn from_env() -> Result<Option<Self>, ConfigError> {
        let id = |what: &str| {
            let name = format!("SOURCERYKIT_{what}_ID");
            let id = crate::env(&name).map(|id| id.parse()).transpose();
            id.map_err(|_| {
                ConfigError::new(format!("{name} is not a UUID; correct it or remove it"))
            })
        };
        let key = crate::env("SOURCERYKIT_INTEGRATION_KEY").map(Credential::api_key);
        Ok(
            match (id("MIDDLEWARE")?, id("TABLE")?, id("COLLECTION")?, key) {
                (Some(middleware), Some(table), Some(collection), Some(integration)) => {
                    Some(Self {
                        middleware,
                        table,
                        collection,
                        integration,
                    })
                }
                _ => None,
            },
        )
    }
}

#[derive(Deserialize)]
struct Item {
    id: Uuid,
    #[serde(default)]
    name: String,
}

#[derive(Deserialize)]
struct Catalogue {
    middlewares: Vec<Middleware>,
}

#[derive(Deserialize)]
struct Middleware {
    id: Uuid,
    databases: Vec<Database>,
}

#[derive(Deserialize)]
struct Database {
    name: String,
    schemas: Vec<Schema>,
}

#[derive(Deserialize)]
struct Schema {
    id: Uuid,
    tables: Vec<Item>,
}

#[derive(Deserialize)]
struct Integration {
    api_key: String,
}

impl Provably {
    /// Creates the `intercepts` table, lets `reader` read it, and registers the database. It may be repeated.
    ///
    /// This sends `reader`'s name and password to Provably, so that role must be able to write nothing, and to read
    /// none of toolgate's own tables. Its host is the database's address as the backend sees it.
    ///
    /// # Errors
    ///
    /// [`ProvablyError::Setup`] if `reader` is no such role, and its password is then not sent. Otherwise the
    /// database or the backend failed.
    pub async fn init(&self, reader: &PostgresUrl) -> Result<(), ProvablyError> {
        let database = self.tables.url.database();
        if reader.database() != database {
            let problem = format!(
                "the reader's URL must name the database {database:?}, into which the rows are written"
            );
            return Err(ProvablyError::Setup(problem));
        }
        if reader.password().is_none_or(str::is_empty) {
            let problem = "the reader's URL needs a password, with which the backend logs in";
            return Err(ProvablyError::Setup(problem.into()));
        }
        if reader.password() == self.tables.url.password() {
            let problem = "the reader has the password of the role that writes; make a read-only role with one of its own";
            return Err(ProvablyError::Setup(problem.into()));
        }
        self.tables.prepare(reader.user()).await?;
        self.deadline().run(self.register(reader)).await
    }

    /// Checks the credential, the table and the registration, and changes nothing.
    pub async fn check(&self) -> Result<(), ProvablyError> {
        self.tables.check().await?;
        self.deadline().run(self.locate()).await.map(drop)
    }

    async fn register(&self, reader: &PostgresUrl) -> Result<(), ProvablyError> {
        let backend = &self.backend;
        let middleware = match self.named("middlewares", MIDDLEWARE).await? {
            Some(id) => id,
            None => {
                backend
                    .create::<Item>("middlewares/provably", &json!({}))
                    .await?
                    .id
            }
        };
        let databases = format!("middlewares/{middleware}/databases");
        let database = match self.named(&databases, reader.database()).await? {
            Some(id) => id,
            None => {
                let login = json!({
                    "name": reader.database(),
                    "username": reader.user(),
                    "password": reader.password(),
                    "provider": "postgresql",
                    "uri": reader.address(),
                });
                backend.create::<Item>(&databases, &login).await?.id
            }
        };
        let (schema, table) = self.table(middleware).await?.ok_or_else(|| {
            ProvablyError::Setup(format!(
                "Provably sees no table {INTERCEPTS} in its database {:?}, which may have been registered before the \
                 table was made; use a database with another name",
                reader.database()
            ))
        })?;
        let collection = match self.named("collections", &self.project).await? {
            Some(id) => id,
            None => {
                let columns =
                    format!("{databases}/{database}/schemas/{schema}/tables/{table}/columns");
                let columns: Vec<Item> = backend.get(&columns).await?;
                let collection = json!({
                    "name": self.project,
                    "publicity_status": "private",
                    "middleware_id": middleware,
                    "database_id": database,
                    "schema_id": schema,
                    "table_id": table,
                    "enabled_columns": columns.iter().map(|column| json!({"id": column.id})).collect::<Vec<_>>(),
                    "is_descriptions_generated": false,
                    "entities": [],
                    "integrations": [],
                    "query_price": 0,
                    "is_general_sql_queries_enabled": true,
                });
                backend.create::<Item>("collections", &collection).await?.id
            }
        };
        self.integration(collection).await.map(drop)
    }

    pub(super) async fn setup(&self) -> Result<&Setup, ProvablyError> {
        let find = || async {
            let (middleware, table, collection) = self.locate().await?;
            Ok(Setup {
                middleware,
                table,
                collection,
                integration: self.integration(collection).await?,
            })
        };
        self.setup.get_or_try_init(find).await
    }

    /// The ids of the middleware, the table and the collection.
    async fn locate(&self) -> Result<(Uuid, Uuid, Uuid), ProvablyError> {
        let missing = |what: &str| {
            ProvablyError::Setup(format!(
                "Provably has no {what}; run `toolgate provably init`"
            ))
        };
        let middleware = self
            .named("middlewares", MIDDLEWARE)
            .await?
            .ok_or_else(|| missing("middleware"))?;
        let (_, table) = self
            .table(middleware)
            .await?
            .ok_or_else(|| missing("table of this database"))?;
        let collection = self.named("collections", &self.project).await?;
        Ok((
            middleware,
            table,
            collection.ok_or_else(|| missing(&format!("collection {:?}", self.project)))?,
        ))
    }

    async fn named(&self, list: &str, name: &str) -> Result<Option<Uuid>, ProvablyError> {
        Ok(self
            .backend
            .get::<Vec<Item>>(list)
            .await?
            .iter()
            .find(|item| item.name == name)
            .map(|item| item.id))
    }

    /// The ids of the schema and the table.
    async fn table(&self, middleware: Uuid) -> Result<Option<(Uuid, Uuid)>, ProvablyError> {
        let Catalogue { middlewares } = self.backend.get("data").await?;
        let databases = middlewares
            .iter()
            .filter(|found| found.id == middleware)
            .flat_map(|found| &found.databases);
        let mut schemas = databases
            .filter(|found| found.name == self.tables.url.database())
            .flat_map(|found| &found.schemas);
        Ok(schemas.find_map(|schema| {
            Some((
                schema.id,
                schema.tables.iter().find(|it| it.name == INTERCEPTS)?.id,
            ))
        }))
    }

    async fn integration(&self, collection: Uuid) -> Result<Credential, ProvablyError> {
        let wanted = json!({
            "name": INTERCEPTS,
            "description": INTERCEPTS,
            "type": "agent",
            "role": "developer",
            "is_enabled": true,
            "collections": [collection],
        });
        Ok(Credential::api_key(
            self.backend
                .post::<Integration>("integrations/ensure", &wanted)
                .await?
                .api_key,
        ))
    }
}
