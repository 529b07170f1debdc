//! Verdicts over time, and where the gates and the endpoint index say no most.

use std::time::Duration;

use axum::extract::{Query, State};
use maud::{Markup, html};
use serde::Deserialize;
use toolgate::journal::{Activity, Ranked, VerdictCounts};
use toolgate::record::{Cost, Timestamp};

use super::{Page, given};
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::problem::Problem;
use crate::serve::view::{self, Line, Section, Tone, VERDICTS};

#[derive(Clone, Copy, PartialEq)]
enum Span {
    Day,
    Week,
    Month,
}

impl Span {
    const ALL: [Self; 3] = [Self::Day, Self::Week, Self::Month];

    /// Its name in a URL.
    fn key(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
        }
    }

    fn label(self) -> &'static str {
        match self {
            Self::Day => "24 hours",
            Self::Week => "7 days",
            Self::Month => "30 days",
        }
    }

    /// The time that one column of its chart covers.
    fn period(self) -> Duration {
        match self {
            Self::Day => Duration::from_hours(1),
            Self::Week => Duration::from_hours(6),
            Self::Month => Duration::from_hours(24),
        }
    }

    fn columns(self) -> u32 {
        match self {
            Self::Day => 24,
            Self::Week => 28,
            Self::Month => 30,
        }
    }
}

#[derive(Deserialize)]
pub(in crate::serve) struct Choice {
    #[serde(default)]
    span: String,
}

pub(in crate::serve) async fn show(
    State(app): State<App>,
    visitor: Visitor,
    Query(choice): Query<Choice>,
) -> Page {
    let store = app.store_for(&visitor);
    let key = given(&choice.span).unwrap_or(Span::Day.key());
    let Some(chosen) = Span::ALL.into_iter().find(|span| span.key() == key) else {
        return Err(Problem::invalid(format_args!(
            "{key:?} is not a span; choose day, week or month"
        )));
    };
    let period = chosen.period();
    let columns = chosen.columns();
    let now = store.now().millis();
    let last_column = Timestamp::from_millis(now - now % period.as_millis() as i64);
    let since = last_column.minus(period * (columns - 1));
    let is_behind = !app.catch_up().await;
    let activity = store.activity(since).await?;
    let column = |start: Timestamp| {
        let mut counts = VerdictCounts::default();
        for (_, hour) in activity.hours.range(start..start.plus(period)) {
            counts += *hour;
        }
        (start, counts)
    };
    let periods: Vec<_> = (0..columns)
        .map(|index| column(since.plus(period * index)))
        .collect();
    let totals = activity.verdicts();
    let from = view::utc(since, "%Y-%m-%dT%H:%M");
    let runs =
        |filters: &[(&str, &str)]| view::href("/runs", &[filters, &[("since", &*from)]].concat());

    let content = html! {
        header.title {
            h1 { "Overview" }
            p { "Every decision since " (view::minute(since)) " UTC." }
            nav.switch aria-label="Span" {
                @for span in Span::ALL {
                    a href={ "/overview?span=" (span.key()) } aria-current=[(span == chosen).then_some("true")] { (span.label()) }
                }
            }
        }
        @if is_behind { (view::behind()) }
        div.stack {
            div.totals {
                @for (verdict, name) in VERDICTS.into_iter().zip(["Allowed", "Deferred", "Denied"]) {
                    a.card.(Tone::from(verdict)) href=(runs(&[("verdict", verdict.as_str())])) { span { (name) } strong { (view::number(totals.of(verdict))) } }
                }
                a.card.plain href=(runs(&[("trouble", "blocked")])) { span { "Requests blocked" } strong { (view::number(activity.blocked_total)) } }
            }
            @if totals.total() == 0 {
                (view::empty("No decisions in this span", html! { "Choose a longer span, or run an agent that calls a tool." }))
            } @else {
                section.card.panel { h2 { "Verdicts over time" } (view::chart(&periods)) }
            }
            @if !activity.costs.is_empty() || !activity.unpriced.is_empty() { (costs(&activity)) }
            div.panels {
                (ranking("Most denied tools", Tone::Bad, &activity.denied, html! { "No call was denied." }, |denied| html! {
                    a href=(runs(&[("verdict", "DENY"), ("tool", &denied.what)])) { code { (Line(&denied.what)) } }
                }))
                (ranking("Blocked endpoints", Tone::Plain, &activity.blocked, html! { "No request was blocked." }, |blocked| html! {
                    a href=(runs(&[("request", &blocked.what)])) { code { (Line(&blocked.what)) } }
                }))
            }
            (ranking("Where the shadow policy disagrees", Tone::Info, &activity.disagreements, html! {
                "Nowhere. To try a policy on real calls before it decides any, set " code { "TOOLGATE_SHADOW_POLICY" } " for your agents."
            }, |case| html! {
                a href={ "/runs/" (case.example) } { code { (Line(&case.what.tool)) } }
                span.muted { " is " } (view::verdict(case.what.enforced)) span.muted { " and would be " } (view::verdict(case.what.shadow))
            }))
        }
    };
    view::framed(&app, &visitor, Section::Overview, None, content).await
}

fn costs(activity: &Activity) -> Markup {
    let mut total = Cost::default();
    let mut models: Vec<_> = activity.costs.iter().collect();
    models.sort_by_key(|(_, cost)| std::cmp::Reverse(**cost));
    for (_, cost) in &models {
        total += **cost;
    }
    html! {
        section.card.panel #cost {
            h2 { "Cost: " @if !activity.unpriced.is_empty() { "at least " } (total) }
            ol.ranking {
                @for (model, cost) in models { li { code { (Line(model)) } strong { (cost) } } }
                @for model in &activity.unpriced {
                    li { code { (Line(&model.what)) } span.muted { "no price, requests: " (view::number(model.count)) } }
                }
            }
            small { "In the currency of your prices. A runner that was given none records no cost." }
        }
    }
}

fn ranking<T>(
    title: &str,
    tone: Tone,
    rows: &[Ranked<T>],
    if_empty: Markup,
    name: impl Fn(&Ranked<T>) -> Markup,
) -> Markup {
    html! {
        section.card.panel {
            h2 { (title) }
            @if let Some(first) = rows.first() {
                ol.ranking { @for row in rows {
                    li { span { (name(row)) } strong { (view::number(row.count)) } (view::bar(tone, row.count, first.count)) }
                } }
            } @else {
                p.muted { (if_empty) }
            }
        }
    }
}
