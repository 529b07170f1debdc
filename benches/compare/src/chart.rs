//! A bar chart, as SVG.

const LONGEST: f64 = 400.0;

/// One bar for each name and value. toolgate's are in colour.
pub fn bars(title: &str, bars: &[(&str, f64)]) -> String {
    let (most, height) = (
        bars.iter().map(|(_, value)| *value).fold(0.0, f64::max),
        56 + 30 * bars.len(),
    );
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" font-family="sans-serif" font-size="13" role="img">
<title>{title}</title>
<rect width="720" height="{height}" rx="8" fill="#fff"/>
<text x="16" y="26" font-weight="bold">{title}</text>
"##
    );
    for ((name, value), top) in bars.iter().zip((44..).step_by(30)) {
        let (width, line) = ((value / most * LONGEST).round(), top + 15);
        let (end, colour) = (
            272.0 + width,
            if name.starts_with("toolgate") {
                "#2f4bd0"
            } else {
                "#8a8f98"
            },
        );
        svg += &format!(r#"<text x="256" y="{line}" text-anchor="end">{name}</text>"#);
        svg += &format!(r#"<rect x="266" y="{top}" width="{width}" height="21" fill="{colour}"/>"#);
        svg += &format!("<text x=\"{end}\" y=\"{line}\">{value:.0}</text>\n");
    }
    svg + "</svg>\n"
}
