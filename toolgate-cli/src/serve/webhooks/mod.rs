//! Tells other programs, and people in Slack, of calls that wait, are answered or lapse.

mod delivery;
mod slack;
mod standard;

use std::time::Duration;

use anyhow::ensure;
use tokio::sync::watch;
use tokio::task::JoinSet;
use toolgate::Store;
use toolgate::journal::{News, Notice};
use url::Url;

use self::standard::Secrets;
use super::outbound;

#[derive(clap::Args)]
#[group(id = "webhook_options")]
#[command(next_help_heading = "Webhooks")]
pub(super) struct Options {
    /// Post waiting, answered and lapsed calls here, signed with TOOLGATE_WEBHOOK_SECRET; may be repeated
    #[arg(long, value_name = "URL")]
    webhook: Vec<String>,
    /// Post a short message about each to this incoming webhook of Slack's
    // Kept as text and never shown by clap, since the URL is its secret.
    #[arg(
        long,
        value_name = "URL",
        env = "TOOLGATE_SLACK_WEBHOOK",
        hide_env_values = true
    )]
    slack_webhook: Option<String>,
    /// Also send each call's arguments and reasons, and the notes of its answers
    #[arg(long)]
    webhook_arguments: bool,
}

/// How much of a call a message has.
#[derive(Clone, Copy, PartialEq)]
enum Content {
    Ids,
    Arguments,
}

enum Format {
    Standard(Secrets),
    Slack,
}

/// Somewhere to post to.
pub(super) struct Endpoint {
    url: Url,
    format: Format,
    content: Content,
    client: reqwest::Client,
}

impl Options {
    pub(super) fn endpoints(self) -> anyhow::Result<Vec<Endpoint>> {
        let content = if self.webhook_arguments {
            Content::Arguments
        } else {
            Content::Ids
        };
        let endpoint = |url: Url, format| {
            anyhow::Ok(Endpoint {
                client: outbound::client(&url)?,
                url,
                format,
                content,
            })
        };
        let mut endpoints = Vec::new();
        for text in &self.webhook {
            let url = outbound::destination("--webhook", text)?;
            endpoints.push(endpoint(url, Format::Standard(Secrets::from_env()?))?);
        }
        if let Some(text) = self.slack_webhook.filter(|text| !text.trim().is_empty()) {
            let url = outbound::destination("--slack-webhook", &text)?;
            endpoints.push(endpoint(url, Format::Slack)?);
        }
        ensure!(
            content == Content::Ids || !endpoints.is_empty(),
            "--webhook-arguments needs --webhook or --slack-webhook"
        );
        Ok(endpoints)
    }
}

impl Endpoint {
    /// What servers that share a store know it by.
    fn subscriber(&self) -> String {
        match self.format {
            Format::Standard(_) => format!("webhook {}", self.url),
            Format::Slack => format!("slack {}", self.url),
        }
    }

    /// What the log calls it.
    fn origin(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    /// `None` if this endpoint has no use for the news.
    fn request(
        &self,
        site: &Site,
        notice: &Notice,
        news: &News,
    ) -> Option<reqwest::RequestBuilder> {
        let request = self.client.post(self.url.clone());
        let request = request.header(reqwest::header::CONTENT_TYPE, "application/json");
        match &self.format {
            Format::Standard(secrets) => {
                let body = standard::body(site, news, self.content);
                Some(secrets.sign(request, &format!("msg_{}", notice.id()), body))
            }
            Format::Slack => Some(request.body(slack::body(site, news, self.content)?)),
        }
    }
}

/// The server that messages come from.
#[derive(Clone)]
struct Site {
    store: Store,
    public_url: Url,
}

impl Site {
    fn link(&self, news: &News) -> String {
        format!("{}approvals/{}", self.public_url, news.record.call.id)
    }
}

/// The tasks that post, one for each endpoint.
pub(super) struct Posting {
    tasks: JoinSet<()>,
    stop: watch::Sender<bool>,
}

impl Posting {
    /// Once this returns, no event is missed, whether or not a server is running.
    pub(super) async fn start(
        endpoints: Vec<Endpoint>,
        store: &Store,
        public_url: &Url,
    ) -> anyhow::Result<Self> {
        let site = Site {
            store: store.clone(),
            public_url: public_url.clone(),
        };
        let (stop, stopping) = watch::channel(false);
        let mut tasks = JoinSet::new();
        for endpoint in endpoints {
            let sender = delivery::Sender::subscribe(endpoint, site.clone()).await?;
            tasks.spawn(sender.run(stopping.clone()));
        }
        Ok(Self { tasks, stop })
    }

    /// Lets the posts that are under way finish, so that they are not sent again.
    pub(super) async fn stop(self, grace: Duration) {
        self.stop.send_replace(true);
        _ = tokio::time::timeout(grace, self.tasks.join_all()).await;
    }
}
