//! The shop's orders, and the tools that act on them for whoever asks.

use std::collections::HashMap;

use anyhow::{Context as _, ensure};
use tokio::sync::Mutex;
use toolgate::prelude::*;

#[tool_type]
#[derive(Clone)]
pub(crate) struct Order {
    customer: String,
    total: u32,
    refunded: u32,
}

/// Orders by their number. They live in memory, where a real shop has a database.
pub(crate) struct Shop(Mutex<HashMap<String, Order>>);

impl Shop {
    pub(crate) fn new() -> Self {
        let orders = [
            ("A-1", "alice", 400),
            ("A-2", "alice", 5000),
            ("B-1", "bob", 60),
            ("M-1", "morgan", 900),
        ];
        let order = |(number, customer, total): (&str, &str, u32)| {
            (
                number.into(),
                Order {
                    customer: customer.into(),
                    total,
                    refunded: 0,
                },
            )
        };
        Self(Mutex::new(orders.map(order).into()))
    }
}

/// The actor comes from the request's token, so no prompt can make a tool act for someone else.
fn own<'a>(
    orders: &'a mut HashMap<String, Order>,
    call: &CallInfo,
    number: &str,
) -> anyhow::Result<&'a mut Order> {
    let is_own = |order: &&mut Order| call.actor().is_some_and(|actor| actor.id == order.customer);
    orders
        .get_mut(number)
        .filter(is_own)
        .context("the customer has no such order")
}

#[function_tools]
impl Shop {
    /// Look up one of the customer's orders.
    #[function_tool(side_effects = [])]
    async fn get_order(&self, #[inject] call: CallInfo, order: &str) -> anyhow::Result<Order> {
        own(&mut *self.0.lock().await, &call, order).cloned()
    }

    /// Refund some or all of one of the customer's orders.
    #[function_tool(side_effects = ["payment"])]
    async fn refund(
        &self,
        #[inject] call: CallInfo,
        #[destination] order: &str,
        #[schemars(range(min = 1))] amount: u32,
    ) -> anyhow::Result<Order> {
        let mut orders = self.0.lock().await;
        let order = own(&mut orders, &call, order)?;
        let left = order.total - order.refunded;
        ensure!(amount <= left, "only {left} is left to refund");
        order.refunded += amount;
        Ok(order.clone())
    }
}
