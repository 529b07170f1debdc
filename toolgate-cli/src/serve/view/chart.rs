//! Charts as inline SVG.

use maud::{Markup, html};
use toolgate::journal::VerdictCounts;
use toolgate::record::Timestamp;

use super::{Tone, VERDICTS, minute, number, utc};

const HEIGHT: f64 = 100.0;
/// One denial among thousands of calls must still show.
const THINNEST: f64 = 0.8;
const LABELS: usize = 4;

/// A stacked column for each period, by its start.
pub(in crate::serve) fn chart(periods: &[(Timestamp, VerdictCounts)]) -> Markup {
    let highest = periods
        .iter()
        .map(|(_, counts)| counts.total())
        .max()
        .unwrap_or(0)
        .max(2);
    let step = 10u64.pow(highest.ilog10()).max(2);
    let top = highest.next_multiple_of(step);
    let describe = |counts: &VerdictCounts| {
        VERDICTS
            .map(|verdict| format!("{} {verdict}", number(counts.of(verdict))))
            .join(", ")
    };
    html! {
        figure.chart {
            div.scale aria-hidden="true" { span { (number(top)) } span { (number(top / 2)) } span { "0" } }
            svg viewBox={ "0 0 " (periods.len() * 10) " " (HEIGHT) } preserveAspectRatio="none" role="list" aria-label="Verdicts over time" {
                @for y in [0.0, HEIGHT / 2.0, HEIGHT] { line x1="0" x2="100%" y1=(y) y2=(y) {} }
                @for (index, (start, counts)) in periods.iter().enumerate() {
                    @let heights = VERDICTS.map(|verdict| match counts.of(verdict) {
                        0 => 0.0,
                        count => (count as f64 / top as f64 * HEIGHT).max(THINNEST),
                    });
                    g role="listitem" {
                        title { (minute(*start)) " UTC: " (describe(counts)) }
                        @for (layer, verdict) in VERDICTS.into_iter().enumerate() {
                            @let y = HEIGHT - heights[..=layer].iter().sum::<f64>();
                            rect.(Tone::from(verdict)) x=(index * 10 + 1) width="8" y=(format!("{y:.2}")) height=(format!("{:.2}", heights[layer])) {}
                        }
                    }
                }
            }
            figcaption aria-hidden="true" {
                @for label in 0..LABELS {
                    @if let Some((start, _)) = periods.get(label * periods.len() / LABELS) { span { (utc(*start, "%m-%d %H:%M")) } }
                }
            }
        }
    }
}

/// A horizontal bar, as long as `count` is of `most`.
pub(in crate::serve) fn bar(tone: Tone, count: u64, most: u64) -> Markup {
    html! { svg.bar aria-hidden="true" { rect.(tone) rx="2" height="100%" width={ (count * 100 / most.max(1)) "%" } {} } }
}
