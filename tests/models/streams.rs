//! Streams that are split, cut, garbled, or read slowly.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::{Body, Bytes};
use futures_util::StreamExt as _;
use proptest::prelude::*;
use proptest::sample::Index;
use toolgate::model::ModelError;
use toolgate::prelude::*;
use toolgate::record::{Content, Event};

use super::stage::{Case, amount, cases, model_error, order};
use super::wire::{Api, Then, Turn, Wire, call, say};
use crate::support::{Server, seeded};

fn streamed() -> impl Iterator<Item = Case> {
    cases().filter(|case| case.streamed)
}

/// Reads each response as one turn of a run, and checks that each is this turn.
async fn assert_each_reads_as(case: Case, turn: &Turn, responses: Vec<Wire>) {
    let count = responses.len();
    let stage = case
        .serve(responses.into_iter().chain([case.wire(&say(""))]))
        .await;
    let agent = stage.builder().max_turns(count as u32 + 1).build().unwrap();
    let (outcome, text) = case.drive(stage.runner.run(&agent, "go")).await;
    assert_eq!(
        (outcome.unwrap().finished().unwrap().turns() as usize, text),
        (count + 1, turn.text.repeat(count))
    );
    let items = case.api.items(turn);
    assert_eq!(
        stage
            .conversation(count)
            .windows(items.len())
            .filter(|sent| *sent == items)
            .count(),
        count
    );
    assert_eq!(stage.effects.all().len(), count * turn.calls.len());
}

#[tokio::test]
async fn a_stream_reads_the_same_split_at_every_byte_offset() {
    let turn = Turn {
        text: "é→😀".into(),
        ..call("a", "lookup", order("ü"))
    };
    for case in streamed() {
        let sse = case
            .api
            .sse(&case.api.events(&turn))
            .replace('\n', "\r\n")
            .into_bytes();
        let splits: Vec<_> = (1..sse.len())
            .map(|at| Wire::stream([&sse[..at], &sse[at..]]))
            .collect();
        for batch in splits.chunks(32) {
            assert_each_reads_as(case, &turn, batch.to_vec()).await;
        }
    }
}

#[tokio::test]
async fn a_stream_that_ends_well_is_recorded_as_it_came() {
    for case in streamed() {
        let stage = case.play(&[say("hello")]).await;
        let record = stage
            .runner
            .store()
            .read_run(stage.run().await.unwrap().id())
            .await
            .unwrap();
        let recorded = record
            .entries()
            .iter()
            .find_map(|entry| match &entry.event {
                Event::Exchanged(exchange) => exchange.response.clone()?.content,
                _ => None,
            });
        assert_eq!(
            recorded,
            Some(Content::Text(case.api.sse(&case.api.events(&say("hello")))))
        );
    }
}

fn block_on(test: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(test);
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn any_text_survives_any_framing_and_a_split_at_every_byte_at_once(
        text in "[a-z]\\PC{0,12}[\n\"\\\\]",
        api in prop::sample::select(&Api::ALL[..]),
        newline in prop::sample::select(&["\n", "\r\n", "\r"][..]),
        start in prop::sample::select(&["", "\u{feff}", ": keep-alive\n\n"][..]),
        field in prop::sample::select(&["data: ", "data:", ": comment\ndata:\ndata: "][..]),
        size in 2..200usize,
    ) {
        let turn = Turn { text: text.clone(), ..call("a", "lookup", order(&text)).and("b", "lookup", order("B")) }.reasoned("c2ln");
        let sse = [start, &api.sse(&api.events(&turn)).replace("data: {", &format!("{field}{{"))].concat().replace('\n', newline);
        let responses = [1, size].map(|size| Wire::stream(sse.as_bytes().chunks(size)));
        block_on(assert_each_reads_as(Case { api, streamed: true }, &turn, responses.into()));
    }

    #[test]
    fn a_reply_with_any_part_replaced_is_read_or_refused_and_runs_no_call_twice(
        place in any::<Index>(),
        junk in prop::sample::select(vec![json!(null), json!(-1), json!("x"), json!([]), json!([1]), json!({})]),
    ) {
        block_on(async {
            for case in cases() {
                let turn = Turn { text: "Hi.".into(), ..call("a", "refund", amount(5)) }.reasoned("c2ln");
                let mut reply = if case.streamed { case.api.events(&turn).into() } else { case.api.body(&turn) };
                let places = pointers(&reply, "");
                *reply.pointer_mut(place.get::<String>(&places)).unwrap() = junk.clone();
                let first = reply.as_array().map_or_else(|| Wire::json(200, &reply), |events| Wire::stream([case.api.sse(events)]));
                let stage = case.serve([first, case.wire(&say("ok"))]).await;
                if let Err(error) = stage.run().await {
                    model_error(&error);
                }
                assert!(stage.effects.all().len() < 2);
            }
        });
    }
}

fn pointers(value: &Value, parent: &str) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Object(fields) => fields
            .iter()
            .map(|(name, field)| (format!("{parent}/{name}"), field))
            .collect(),
        Value::Array(items) => items
            .iter()
            .zip(0..)
            .map(|(item, at)| (format!("{parent}/{at}"), item))
            .collect(),
        _ => Vec::new(),
    };
    children
        .into_iter()
        .flat_map(|(place, child)| pointers(child, &place).into_iter().chain([place]))
        .collect()
}

#[tokio::test]
async fn a_call_from_a_stream_that_ends_or_breaks_before_its_last_event_never_runs() {
    for case in streamed() {
        let sse = case
            .api
            .sse(&case.api.events(&call("a", "refund", amount(5))));
        let last = ["finish_reason", "response.completed", "message_stop"]
            .iter()
            .find_map(|word| sse.find(word))
            .unwrap();
        let whole = last + sse[last..].find("\n\n").unwrap() + 2;
        // Inside each event, at the end of its line, and after it.
        let ends = sse
            .match_indices("\n\n")
            .flat_map(|(at, _)| [at - 5, at, at + 1, at + 2])
            .filter(|at| *at < whole);
        let cuts = ends.flat_map(|at| {
            [Then::End, Then::Break].map(|then| Wire::stream([&sse[..at]]).then(then))
        });
        let done_too_early = Wire::stream([
            &sse[..sse[..last].rfind("\n\n").unwrap()],
            "\n\ndata: [DONE]\n\n",
        ]);
        let cuts: Vec<_> = cuts.chain([done_too_early]).collect();

        let stage = case
            .serve(
                cuts.iter()
                    .cloned()
                    .chain([Wire::stream([&sse[..whole]]), case.wire(&say("ok"))]),
            )
            .await;
        let agent = stage.agent();
        for _ in &cuts {
            let error = stage.finish(&agent, "go").await.unwrap_err();
            assert!(
                matches!(
                    model_error(&error),
                    ModelError::Incomplete | ModelError::Http(_)
                ),
                "{error}"
            );
        }
        assert!(stage.effects.all().is_empty());
        stage.finish(&agent, "go").await.unwrap();
        assert_eq!(stage.effects.all(), ["refund A 5"]);
    }
}

#[tokio::test]
async fn a_slow_reader_holds_the_server_back() {
    const PIECE: usize = 16 << 10;
    for case in streamed() {
        // A stream without end, of one text delta over and over.
        let sse = case.api.sse(&case.api.events(&say("x".repeat(2 * PIECE))));
        let events: Vec<_> = sse
            .split_inclusive("\n\n")
            .map(|event| Bytes::from(event.to_owned()))
            .collect();
        let first = events.iter().position(|event| event.len() > PIECE).unwrap();
        let sent = Arc::new(AtomicUsize::new(0));
        let counted = sent.clone();
        let server = Server::start(move |_| {
            let events = events.clone();
            let counted = counted.clone();
            let next = move || events[counted.fetch_add(1, Ordering::SeqCst).min(first)].clone();
            Body::from_stream(futures_util::stream::repeat_with(next).map(Ok::<_, Infallible>))
        });
        let stage = case.meet(server.await).await;

        let mut stream = stage.runner.run(&stage.agent(), "go").stream();
        for _ in 0..50 {
            assert!(
                matches!(stream.next().await, Some(Ok(RunEvent::TextDelta(text))) if text.len() == PIECE)
            );
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        let mut before = 0;
        while std::mem::replace(&mut before, sent.load(Ordering::SeqCst)) != before {
            // The kernel's socket buffers hold most of this.
            assert!(
                before * PIECE < 64 << 20,
                "the server is {before} pieces ahead"
            );
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}
