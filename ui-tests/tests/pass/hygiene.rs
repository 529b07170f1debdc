//! The macros need nothing in scope, and are not thrown off by what is.
#![deny(warnings, missing_docs, unreachable_pub, unused_qualifications)]
#![forbid(unsafe_code)]

#[allow(dead_code)]
mod shadowed {
    struct Result;
    struct Option;
    struct Default;
    struct Box;
    mod std {}
    mod core {}

    #[toolgate::trusted_http(endpoints = ["GET https://api.example.com/{id}"], timeout = 5, secret_fields = [])]
    pub(crate) struct Api;

    #[toolgate::function_tool(side_effects = ["write"], timeout = "1m", idempotent, trusted_output = ["$.id"])]
    pub(crate) async fn tool(#[inject] _http: toolgate::Http<Api>, #[destination] r#type: &str, tool: u8) -> usize {
        r#type.len() + usize::from(tool)
    }
}

macro_rules! constant_tool {
    ($name:ident, $parameter:ident: $kind:ty) => {
        #[doc = concat!("The tool ", stringify!($name), ".")]
        #[toolgate::function_tool(side_effects = [])]
        fn $name($parameter: $kind) -> String {
            format!("{:?}", $parameter)
        }
    };
}

constant_tool!(echo, text: &str);
constant_tool!(maybe, text: Option<&str>);

fn main() {
    #[toolgate::function_tool(side_effects = [])]
    fn r#match(mut count: u8) -> u8 {
        count += 1;
        count
    }

    let tools = toolgate::tools![shadowed::tool, echo, maybe, r#match].definitions().unwrap();
    let names: Vec<_> = tools.iter().map(|tool| tool.spec().name.as_str()).collect();
    assert_eq!(names, ["tool", "echo", "maybe", "match"]);
    assert_eq!(tools[0].spec().destinations, ["type"]);
    assert_eq!(tools[1].spec().description, "The tool echo.");
}
