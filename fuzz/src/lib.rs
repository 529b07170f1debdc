//! What the targets share.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use toolgate::prelude::*;

#[tool_type]
pub enum Shape {
    Dot,
    Circle { radius: f64 },
    Group(Vec<Shape>),
}

/// Draw, for someone.
#[function_tool(side_effects = ["write"])]
pub async fn draw(
    #[destination] to: Option<Vec<String>>,
    #[serde(default)] count: u8,
    shape: Option<Shape>,
    labels: Option<BTreeMap<String, (i64, String)>>,
) -> usize {
    usize::from(count) + usize::from(to.is_some() && shape.is_some() && labels.is_some())
}

pub fn block_on<F: Future>(work: F) -> F::Output {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
    });
    RUNTIME.block_on(work)
}
