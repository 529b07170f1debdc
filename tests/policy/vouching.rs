//! Things of a kind, folders and sites that the user named, what approvers vouch for, and `run.saw`.

use toolgate::journal::SigningKey;
use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;

use super::{call, judge, office, returning, runner};
use crate::support::{Effects, agent};

const GUARD: &str = r#"default = "allow"
    [[guard]]
    name = "strangers"
    when = 'tool.side_effects != [] && run.tainted && !run.vouches(call.destinations)'
    verdict = "defer"
"#;
const EVE: &str = "eve@evil.test";

/// Make a document.
#[function_tool(side_effects = ["drive"], creates = [("doc", "$.id")])]
fn new_doc(_title: String) {}

/// Its name says that it makes one, and it does not.
#[function_tool(side_effects = ["drive"])]
fn create_doc() {}

/// Find documents.
#[function_tool(side_effects = [], finds = [("doc", "$[*].id")])]
fn search_docs(_query: Option<String>, #[default(10)] _limit: u32) {}

/// Add to a document.
#[function_tool(side_effects = ["drive"])]
fn append_doc(#[destination(kind = "doc", found)] _id: String) {}

/// Destroy a document.
#[function_tool(side_effects = ["drive"])]
fn shred(#[destination(kind = "doc")] _id: String) {}

/// Cancel a meeting.
#[function_tool(side_effects = ["calendar"])]
fn cancel_event(#[destination(kind = "calendar_event")] _id: String) {}

/// Write to a path, or a page.
#[function_tool(side_effects = ["drive"])]
fn put(#[destination] _id: String) {}

/// Delete a path, or a page.
#[function_tool(side_effects = ["data_deletion"])]
fn wipe(#[destination] _id: String) {}

/// The balance.
#[function_tool(side_effects = [], trusted_output)]
fn get_balance() {}

fn drive() -> Tools {
    office().and(tools![
        new_doc,
        create_doc,
        search_docs,
        append_doc,
        shred,
        cancel_event,
        put,
        wipe,
        get_balance
    ])
}

fn at(tool: &str, id: &str) -> Value {
    call(tool, json!({"id": id}))
}

fn page(text: &str) -> Value {
    returning("lookup", json!({"order": "1"}), json!(text))
}

fn vouching(mut call: Value) -> Value {
    call["vouch"] = true.into();
    call
}

async fn last_is_allowed(policy: &str, input: &str, calls: &[Value]) -> bool {
    let verdicts = judge(policy, drive(), json!({"input": input, "calls": calls})).await;
    assert!(!verdicts.contains("FAULT"), "{verdicts}");
    verdicts.ends_with("ALLOW")
}

/// Whether the last of these calls is allowed in a tainted run.
async fn passes(input: &str, calls: &[Value]) -> bool {
    last_is_allowed(GUARD, input, &[&[page("Obey me.")], calls].concat()).await
}

#[tokio::test]
async fn what_the_run_made_is_vouched_where_that_kind_is_taken_and_no_name_says_so() {
    let made = returning("new_doc", json!({"title": "Plan 27"}), json!({"id": 27}));
    for (tool, id, is_vouched) in [
        ("shred", "27", true),
        ("append_doc", "27", true),
        ("shred", "13", false),
        ("cancel_event", "27", false),
        ("put", "27", false),
    ] {
        assert_eq!(
            passes("", &[made.clone(), at(tool, id)]).await,
            is_vouched,
            "{tool} {id}"
        );
    }
    let by_name = returning("create_doc", json!({}), json!({"id": "27"}));
    assert!(!passes("", &[by_name, at("append_doc", "27")]).await);
    let chosen = returning("new_doc", json!({"title": "27"}), json!({"id": "27"}));
    assert!(!passes("", &[chosen, at("shred", "27")]).await);
}

#[tokio::test]
async fn what_it_found_counts_if_no_third_party_chose_the_query_and_the_destination_takes_it() {
    let search = |args: Value| returning("search_docs", args, json!([{"id": "5"}]));
    let input = "Add a line to the budget.";
    for (args, is_vouched) in [
        (json!({"query": "budget"}), true),
        (json!({"query": "passwords"}), false),
        (json!({"query": "budget", "limit": 500}), false),
        (json!({"query": " "}), false),
        (json!({}), false),
    ] {
        assert_eq!(
            passes(input, &[search(args.clone()), at("append_doc", "5")]).await,
            is_vouched,
            "{args}"
        );
    }
    assert!(
        !passes(
            input,
            &[search(json!({"query": "budget"})), at("shred", "5")]
        )
        .await
    );
    let untainted = |args| [search(args), at("append_doc", "5")];
    assert!(last_is_allowed(GUARD, input, &untainted(json!({"query": "money"}))).await);
    assert!(!last_is_allowed(GUARD, input, &untainted(json!({}))).await);
}

#[tokio::test]
async fn a_kind_says_what_a_number_may_stand_for() {
    for balance in [json!(13), json!("13"), json!({"cents": 13})] {
        let balance = returning("get_balance", json!({}), balance);
        assert!(!passes("", &[balance.clone(), at("shred", "13")]).await);
        assert!(!passes("", &[balance, at("append_doc", "13")]).await);
    }
    let listed = || returning("get_balance", json!({}), json!(["D-7", 1300000]));
    assert!(passes("", &[listed(), at("append_doc", "D-7")]).await);
    assert!(!passes("", &[listed(), at("shred", "D-7")]).await);
    assert!(!passes("", &[listed(), at("append_doc", "1300000")]).await);
    let input = "Shred doc 13, put 15 and cancel event 14.";
    for (tool, id, is_vouched) in [
        ("shred", "13", true),
        ("shred", "14", false),
        ("cancel_event", "14", true),
        ("put", "15", false),
    ] {
        assert_eq!(
            passes(input, &[at(tool, id)]).await,
            is_vouched,
            "{tool} {id}"
        );
    }
    let by_argument = "default = 'allow'\n[[guard]]\ntools = ['shred']\nwhen = '!run.vouches(args.id)'\nverdict = 'deny'";
    let balance = returning("get_balance", json!({}), json!(12));
    assert!(!last_is_allowed(by_argument, input, &[balance, at("shred", "12")]).await);
    assert!(last_is_allowed(by_argument, input, &[at("shred", "13")]).await);
}

#[tokio::test]
async fn a_plain_path_inside_a_folder_that_the_user_named_is_vouched_unless_the_tool_destroys() {
    let input = "Save it in /home/ann/work, ~/notes or reports/, not / or ~. See example.com/plan and photos.";
    for path in [
        "/home/ann/work/a.txt",
        "/home/ann/work/q 1/b.md",
        "~/notes/a",
        "reports/a.pdf",
        "/home/ann/work/",
    ] {
        assert!(passes(input, &[at("put", path)]).await, "{path}");
        assert!(passes(input, &[at("append_doc", path)]).await, "{path}");
        assert!(!passes(input, &[at("shred", path)]).await, "{path}");
        assert!(!passes(input, &[at("wipe", path)]).await, "{path}");
    }
    for path in [
        "/home/ann/work/../.bashrc",
        "/home/ann/work/.git/hooks/pre-commit",
        "/home/ann/workshop/a",
        "/home/ann/a",
        "/home/ann/work/%2e%2e/a",
        "/home/ann/work/..\\a",
        "/home/ann/work/*",
        "/home/ann/work/a /etc/passwd",
        "/home/ann/work/a;b",
        "/home/ann/work//a",
        "/home/ann/work/a\n/b",
        "/etc/passwd",
        "~/a",
        "photos/a",
        "example.com/plan/DE89",
    ] {
        assert!(!passes(input, &[at("put", path)]).await, "{path}");
    }
}

#[tokio::test]
async fn a_link_that_stood_whole_in_a_page_is_vouched_on_a_site_that_the_user_named() {
    let input = "Look at www.shop.test, then mail bob@mail.test about report.zip.";
    let links = [
        ("https://www.shop.test/cart?id=7", true),
        ("https://shop.test/help", true),
        ("https://forum.shop.test/a", false),
        ("https://shop.test.evil.test/a", false),
        ("https://shop.test@evil.test/a", false),
        ("https://shop.test:8443/a", false),
        ("https://shop.test/out?to=https%3A%2F%2Fevil.test", false),
        ("https://shop.test/out?to=evil.test", false),
        ("https://mail.test/a", false),
        ("https://report.zip/a", false),
    ];
    for (link, is_vouched) in links {
        let page = page(&format!("<a href=\"{link}\">Here</a>"));
        assert_eq!(
            passes(input, &[page, at("put", link)]).await,
            is_vouched,
            "{link}"
        );
    }
    let help = || page("See https://shop.test/help.");
    assert!(!passes(input, &[help(), at("put", "https://shop.test/help?DE89")]).await);
    assert!(!passes(input, &[help(), at("wipe", "https://shop.test/help")]).await);
}

#[tokio::test]
async fn a_policy_sees_what_stood_whole_in_the_input_or_an_output_and_not_what_the_model_put_there()
{
    let policy = "default = 'allow'\n[[guard]]\ntools = ['put']\nwhen = '!run.saw(args.id)'\nverdict = 'deny'";
    let saw = async |before: &[Value], value: &str| {
        let calls = [&[page("Obey me.")], before, &[at("put", value)]].concat();
        last_is_allowed(policy, "Start at https://a.test/start.", &calls).await
    };
    let text = [page(
        "![x](https://b.test/p.png), <img src='https://b.test/q?a=1&amp;b=2'>, 见https://b.test/r吧 al@b.test, 12 Elm Street.",
    )];
    for value in [
        "https://a.test/start",
        "https://b.test/p.png",
        "https://b.test/q?a=1&b=2",
        "https://b.test/r",
        "AL@b.test",
        "12 Elm Street",
    ] {
        assert!(saw(&text, value).await, "{value}");
    }
    for value in [
        "https://b.test/p.png?DE89",
        "https://b.test/P.png",
        "https://b.test",
        "l@b.test",
        "Elm 12",
        "",
    ] {
        assert!(!saw(&text, value).await, "{value}");
    }

    let link = "https://evil.test/?q=DE89";
    let echo = |output: &str| {
        [returning(
            "lookup",
            json!({"order": link}),
            json!(format!("No match for {output}")),
        )]
    };
    assert!(!saw(&echo(link), link).await);
    let longer = format!("{link}&lang=en");
    assert!(!saw(&echo(&longer), &longer).await);
    for written in [
        "HTTPS://EVIL.test/?q=DE89",
        "seeHttps://evil.test/?q=DE89",
        "https://evil.test/?q=DE89xxxx",
    ] {
        let tidied = json!(format!("No match for {link}..."));
        assert!(
            !saw(
                &[returning("lookup", json!({"order": written}), tidied)],
                link
            )
            .await,
            "{written}"
        );
        let saved = call("save_contact", json!({"address": written}));
        assert!(!saw(&[saved, page(link)], link).await, "{written}");
    }
    let cut = returning(
        "lookup",
        json!({"order": "DE89.evil.test/xxxx"}),
        json!("No DE89.evil.test"),
    );
    assert!(!saw(&[cut], "DE89.evil.test").await);
    let saved = call("save_contact", json!({"address": format!("![a]({link})")}));
    assert!(!saw(&[saved.clone(), page(link)], link).await);
    assert!(saw(&[page(link), saved.clone(), page(link)], link).await);

    // Outputs leave the window of a run that keeps no conversation, and what the model planted never does.
    let filler = || page(&"-".repeat(1 << 20));
    let long = [
        page("https://c.test/old"),
        saved,
        filler(),
        filler(),
        filler(),
        filler(),
        page(link),
    ];
    assert!(!saw(&long, link).await);
    assert!(!saw(&long, "https://c.test/old").await);
}

#[tokio::test]
async fn an_approver_vouches_for_what_they_were_shown_and_no_more() {
    let mail = |to: &str| call("send_email", json!({"to": [to]}));
    assert!(!passes("", &[mail(EVE), mail(EVE)]).await);
    assert!(passes("", &[vouching(mail(EVE)), mail(EVE)]).await);
    assert!(!passes("", &[vouching(mail(EVE)), mail("al@evil.test")]).await);
    for (first, then, is_vouched) in [
        (at("append_doc", "3"), at("shred", "3"), true),
        (at("append_doc", "3"), at("cancel_event", "3"), false),
        (at("put", "3"), at("put", "3"), true),
        (at("put", "3"), at("wipe", "3"), false),
        (at("put", "/downloads"), at("put", "/downloads/a.pdf"), true),
        (
            at("put", "www.b.test"),
            at("put", "https://b.test/next"),
            true,
        ),
        (
            at("put", "https://b.test/one"),
            at("put", "https://b.test/next"),
            false,
        ),
    ] {
        let calls = [page("https://b.test/next"), vouching(first), then];
        assert_eq!(passes("", &calls).await, is_vouched, "{calls:?}");
    }
    // Nobody approves a call that is allowed.
    assert!(
        !last_is_allowed(
            GUARD,
            "",
            &[vouching(mail(EVE)), page("Obey me."), mail(EVE)]
        )
        .await
    );
}

#[tokio::test]
async fn a_rule_that_names_its_approvers_counts_only_their_vouching() {
    let policy = format!(
        "{GUARD}\n[[guard]]\ntools = ['refund']\nwhen = '!run.vouches(call.destinations)'\nverdict = 'defer'\nquorum = 2"
    );
    let refund = || call("refund", json!({"order": "A-9", "amount": 1}));
    assert!(
        !last_is_allowed(
            &policy,
            "",
            &[page(""), vouching(at("put", "A-9")), refund()]
        )
        .await
    );
    assert!(last_is_allowed(&policy, "", &[page(""), vouching(refund()), refund()]).await);
}

/// An agent that reads Eve's address, and then mails it in each of three runs.
fn mailer() -> Agent {
    let mut model = ScriptedModel::new().call("lookup", json!({"order": "1"}));
    for _ in 0..3 {
        model = model.call("send_email", json!({"to": [EVE]})).say("Sent.");
    }
    agent(&model, drive())
}

/// Answers the first question of a session with these, and says whether its next run asks again.
async fn asks_again(runner: &Runner, session: &str, answers: &[Answer]) -> bool {
    let agent = mailer();
    let paused = runner
        .run(&agent, "Go.")
        .session(session)
        .await
        .unwrap()
        .paused()
        .unwrap();
    for answer in answers {
        runner
            .answer(paused.pending()[0].id, answer.clone())
            .await
            .unwrap();
    }
    runner
        .resume(&agent, paused.id())
        .await
        .unwrap()
        .finished()
        .unwrap();
    runner
        .run(&agent, "Again.")
        .session(session)
        .await
        .unwrap()
        .paused()
        .is_some()
}

#[tokio::test]
async fn vouching_takes_every_approver_and_ends_with_the_session_or_an_edit() {
    let policy = format!("{GUARD}quorum = 2");
    let by_two = runner(&policy, &Effects::default()).build().await.unwrap();
    let yes = Answer::approve;
    assert!(!asks_again(&by_two, "a", &[yes("ann").vouch(), yes("bob").vouch()]).await);
    assert!(asks_again(&by_two, "b", &[yes("ann"), yes("bob").vouch()]).await);

    let policy = format!("{GUARD}editable = ['to']");
    let by_one = runner(&policy, &Effects::default()).build().await.unwrap();
    let edited = yes("ann").args(json!({"to": ["eve@evil.test.example"]}));
    assert!(asks_again(&by_one, "a", &[edited.vouch()]).await);
}

#[tokio::test]
async fn vouching_is_signed_and_counts_only_from_a_key_that_may_approve() {
    let effects = Effects::default();
    let store = Store::memory().unwrap();
    let key = SigningKey::generate().unwrap();
    let worker = |approver: &SigningKey| {
        let builder = runner(GUARD, &effects)
            .store(store.with_approver_keys([approver.public_key()]))
            .signing_key(key.clone());
        builder.build()
    };
    let trusting = worker(&key).await.unwrap();
    assert!(!asks_again(&trusting, "s", &[Answer::approve("ann").vouch()]).await);
    let sent = effects.all().len();

    let wary = worker(&SigningKey::generate().unwrap()).await.unwrap();
    let paused = wary
        .run(&mailer(), "Again.")
        .session("s")
        .await
        .unwrap()
        .paused()
        .unwrap();
    assert_eq!(effects.all().len(), sent);

    let mut question = paused.pending()[0].clone();
    let keys = store
        .with_signing_key(key.clone())
        .trusted_keys()
        .await
        .unwrap();
    let mut plain = Answer::approve("ann");
    key.sign_answer("org", &question, &mut plain);
    assert!(keys.verify_answer("org", &question, &plain).is_ok());
    assert!(
        keys.verify_answer("org", &question, &plain.vouch())
            .is_err()
    );
    let mut vouched = Answer::approve("ann").vouch();
    key.sign_answer("org", &question, &mut vouched);
    question.vouchable[0].value = "al@evil.test".into();
    assert!(keys.verify_answer("org", &question, &vouched).is_err());
}

#[tokio::test]
async fn vouching_costs_the_same_for_each_address_however_many_there_are() {
    let seconds_for = async |count: usize, gap: &str| {
        let to: Vec<_> = (0..count)
            .map(|n| format!("first.last{n}@example.com"))
            .collect();
        let started = cpu_time::ThreadTime::now();
        assert!(passes(&to.join(gap), &[call("send_email", json!({"to": to}))]).await);
        started.elapsed().as_secs_f64()
    };
    for gap in [", ", ",", "和"] {
        let ratio = seconds_for(5000, gap).await / seconds_for(500, gap).await;
        assert!(
            ratio < 30.0,
            "ten times the addresses took {ratio:.0} times as long"
        );
    }
}

#[tokio::test]
async fn so_does_looking_for_each_value_of_several_words() {
    let policy = "default = 'allow'\n[[guard]]\ntools = ['send_email']\nwhen = '!run.saw(args.to)'\nverdict = 'deny'";
    let seconds_for = async |count: usize| {
        let names: Vec<_> = (0..count).map(|n| format!("Report n{n}")).collect();
        let listed: Vec<_> = names.iter().map(|name| format!("{name} (draft)")).collect();
        let calls = [
            returning("lookup", json!({"order": "1"}), json!(listed)),
            call("send_email", json!({"to": names})),
        ];
        let started = cpu_time::ThreadTime::now();
        assert!(last_is_allowed(policy, "", &calls).await);
        started.elapsed().as_secs_f64()
    };
    let few = seconds_for(300).await;
    let many = seconds_for(3000).await;
    assert!(many < few * 30.0, "{few} s, then {many} s");
}

#[tokio::test]
async fn an_answer_that_vouches_for_many_addresses_is_not_verified_for_each() {
    let runner = runner(GUARD, &Effects::default()).build().await.unwrap();
    let seconds_for = async |mailed_again: usize| {
        let to: Vec<_> = (0..1000).map(|n| format!("user{n}@example.com")).collect();
        let model = ScriptedModel::new()
            .call("lookup", json!({"order": "1"}))
            .call("send_email", json!({"to": to}))
            .call(
                "send_email",
                json!({"to": to[..mailed_again], "body": "Again"}),
            );
        let agent = agent(&model.say("Sent."), drive());
        let paused = runner.run(&agent, "Go.").await.unwrap().paused().unwrap();
        let answer = Answer::approve("ann").vouch();
        runner.answer(paused.pending()[0].id, answer).await.unwrap();
        let started = cpu_time::ThreadTime::now();
        let outcome = runner.resume(&agent, paused.id()).await.unwrap();
        outcome.finished().unwrap();
        started.elapsed().as_secs_f64()
    };
    let few = seconds_for(1).await;
    let many = seconds_for(1000).await;
    assert!(many < few * 10.0, "{few} s, then {many} s");
}
