#![deny(unused_must_use)]

use toolgate::prelude::*;

pub async fn ask(runner: Runner, agent: Agent) {
    runner.run(&agent, "Hello").await.unwrap();
}

fn main() {}
