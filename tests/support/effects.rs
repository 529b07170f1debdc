//! Tools that note each time their body runs, so that a guard is proved by its effect.

use std::sync::{Arc, Mutex};

use toolgate::prelude::*;

/// What the tools have done. Give a clone to the runner with `.state(..)`.
#[derive(Clone, Default)]
pub(crate) struct Effects(Arc<Mutex<Vec<String>>>);

impl Effects {
    pub(crate) fn note(&self, effect: impl Into<String>) {
        self.0.lock().unwrap().push(effect.into());
    }

    pub(crate) fn all(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }
}

/// Look an order up.
#[function_tool(side_effects = [])]
pub(crate) async fn lookup(#[inject] effects: State<Effects>, order: String) -> Value {
    effects.note(format!("lookup {order}"));
    json!({"order": order, "total": 120})
}

/// Refund an order.
#[function_tool(side_effects = ["payment"])]
pub(crate) async fn refund(
    #[inject] effects: State<Effects>,
    #[destination] order: String,
    amount: f64,
) -> String {
    effects.note(format!("refund {order} {amount}"));
    format!("refunded {amount}")
}
