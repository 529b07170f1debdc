//! `toolgate tools`: the specs that runners have recorded.

use crate::output::{Output, Table};
use crate::place::Place;

pub(crate) async fn run(place: &Place, output: Output) -> anyhow::Result<()> {
    let tools = place.open_to_read().await?.tools().await?;
    output.show(&tools, || {
        let mut table = Table::new(
            ["TOOL", "SIDE EFFECTS", "DESCRIPTION"],
            "No runner has recorded a tool yet.",
        );
        for tool in &tools {
            table.row([
                &tool.name,
                &tool.side_effects.join(", "),
                &tool.description.lines().next().unwrap_or(""),
            ]);
        }
        table
    })
}
