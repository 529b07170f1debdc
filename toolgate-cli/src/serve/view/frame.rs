//! The document around every page. Its style and script are inline, and the only ones that a browser will run.

use std::sync::LazyLock;

use axum::http::HeaderValue;
use axum::response::Html;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use sha2::{Digest as _, Sha256};

use super::{Line, Lines};
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::problem::Problem;

const STYLE: &str = concat!(
    include_str!("../assets/base.css"),
    include_str!("../assets/pages.css")
);
const SCRIPT: &str = concat!(
    "\"use strict\";\n",
    include_str!("../assets/presses.js"),
    include_str!("../assets/answers.js"),
    include_str!("../assets/live.js"),
    include_str!("../assets/keys.js")
);
const GATE: &str = "M5 20V5M19 20V5M3 8h18M9 13.5l2.2 2.2L15.2 11.6";

pub(in crate::serve) static CONTENT_POLICY: LazyLock<HeaderValue> = LazyLock::new(|| {
    // A browser hashes the text after its parser has turned CRLF into LF.
    let hash = |text: &str| BASE64_STANDARD.encode(Sha256::digest(text.replace("\r\n", "\n")));
    let policy = format!(
        "default-src 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'; img-src data:; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
        hash(STYLE),
        hash(SCRIPT)
    );
    policy.try_into().expect("the policy is ASCII")
});

#[derive(Clone, Copy, PartialEq)]
pub(in crate::serve) enum Section {
    Inbox,
    Runs,
    Overview,
    Endpoints,
    Tools,
    Halt,
}

impl Section {
    const ALL: [Self; 6] = [
        Self::Inbox,
        Self::Runs,
        Self::Overview,
        Self::Endpoints,
        Self::Tools,
        Self::Halt,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Inbox => "Inbox",
            Self::Runs => "Runs",
            Self::Overview => "Overview",
            Self::Endpoints => "Endpoints",
            Self::Tools => "Tools",
            Self::Halt => "Halt",
        }
    }

    fn path(self) -> &'static str {
        match self {
            Self::Inbox => "/",
            Self::Runs => "/runs",
            Self::Overview => "/overview",
            Self::Endpoints => "/endpoints",
            Self::Tools => "/tools",
            Self::Halt => "/halt",
        }
    }

    /// Its icon, as an SVG path.
    fn outline(self) -> &'static str {
        match self {
            Self::Inbox => "M3 13l3-8h12l3 8v6H3zM3 13h5l1.5 3h5l1.5-3h5",
            Self::Runs => "M9 6h12M9 12h12M9 18h12M4 6h.5M4 12h.5M4 18h.5",
            Self::Overview => "M5 20v-7M12 20V4M19 20V9",
            Self::Endpoints => "M10 5H4v15h15v-6M14 4h6v6M20 4l-9 9",
            Self::Tools => "M3 8h18v12H3zM8 8V4h8v4M3 13h18M12 12v3",
            Self::Halt => "M8.5 3h7L21 8.5v7L15.5 21h-7L3 15.5v-7zM8.5 12h7",
        }
    }
}

/// A page for someone who is signed in. `waiting` is the size of the inbox, if the page knows it already.
pub(in crate::serve) async fn framed(
    app: &App,
    visitor: &Visitor,
    section: Section,
    waiting: Option<usize>,
    content: Markup,
) -> Result<Html<String>, Problem> {
    let store = app.store_for(visitor);
    let halts = store.halts().await?;
    let policy = app.guard.current_policy().await;
    // The notice quotes the operator's file.
    let policy_notice = policy.edit_notice().filter(|_| store.tenant().is_none());
    let waiting = match waiting {
        Some(waiting) => waiting,
        None => store.inbox().await?.waiting.len() + store.changed_tools().await?.len(),
    };
    let name = section.name();
    let title = if section == Section::Inbox && waiting > 0 {
        format!("({waiting}) {name}")
    } else {
        name.into()
    };
    let body = html! {
        a.skip href="#content" { "Skip to the content" }
        header.side {
            (brand())
            nav aria-label="Sections" {
                @for this in Section::ALL {
                    a href=(this.path()) aria-current=[(this == section).then_some("page")] {
                        (icon(this.outline())) span { (this.name()) }
                        @if this == Section::Inbox { span.count #waiting data-live="swap" { @if waiting > 0 { (waiting) } } }
                    }
                }
            }
            form.who method="post" action="/logout" {
                span { strong { (Line(visitor.display_name())) } small { (visitor.role) " · " (Line(store.tenant().unwrap_or(store.org()))) } }
                button.quiet { "Sign out" }
            }
        }
        main #content {
            p.notice.bad #offline role="alert" hidden {  }
            div.notices #alerts data-live="swap" {
                @if let Some(notice) = &policy_notice { p.notice.bad #policy-edit role="status" { (Lines(notice)) } }
                @for halt in &halts {
                    p.notice.bad role="status" {
                        strong { "Halted. " }
                        // An operator's name and reason are not for a tenant.
                        @if store.tenant().is_some() { "Some calls wait until an operator lets them go on." } @else { (Line(&halt.to_string())) "." }
                    }
                }
            }
            (content)
        }
    };
    Ok(document(&title, body))
}

/// A page with nothing but a message or a form.
pub(in crate::serve) fn bare(title: &str, content: Markup) -> Html<String> {
    document(
        title,
        html! { main.alone { (brand()) div.card { h1 { (title) } (content) } } },
    )
}

fn document(title: &str, body: Markup) -> Html<String> {
    let favicon = format!(
        "data:image/svg+xml,<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 24 24'>\
         <path d='{GATE}' fill='none' stroke='royalblue' stroke-width='2.5' stroke-linecap='round'/></svg>"
    );
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · toolgate" }
                link rel="icon" href=(favicon);
                style { (PreEscaped(STYLE)) }
                // It comes before any button, so that none can be pressed unguarded.
                script { (PreEscaped(SCRIPT)) }
            }
            body { (body) }
        }
    };
    Html(page.into_string())
}

fn brand() -> Markup {
    html! { a.brand href="/" { (icon(GATE)) "toolgate" } }
}

fn icon(outline: &str) -> Markup {
    html! { svg.icon viewBox="0 0 24 24" aria-hidden="true" { path d=(outline) {} } }
}
