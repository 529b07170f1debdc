//! `#[trusted_command]`.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote};
use syn::parse::ParseStream;
use syn::{Error, LitInt, LitStr, Result, Token, Type, parenthesized};

use crate::options;
use crate::runtime::Runtime;

const OPTIONS: &[&str] = &[
    "program",
    "dir",
    "read",
    "env",
    "secret_env",
    "endpoints",
    "queries",
    "timeout",
    "max_memory_bytes",
    "max_output_bytes",
];

struct Command {
    program: LitStr,
    dir: Type,
    /// Those of both `endpoints` and `queries`.
    endpoints: Vec<LitStr>,
    /// Calls on the runtime's `CommandConfig`.
    settings: Vec<TokenStream>,
}

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let named = match super::unit_struct("trusted_command", item) {
        Ok(named) => named,
        Err(fallback) => return fallback,
    };
    let name = &named.ident;
    let runtime = Runtime::find();
    let toolgate = runtime.path();
    let Command {
        program,
        dir,
        endpoints,
        settings,
    } = match parse(options) {
        Ok(command) => command,
        // The type is still a command, so that its uses add no errors of their own.
        Err(error) => {
            let error = error.into_compile_error();
            return quote! {
                #error
                #[allow(dead_code)]
                #named

                impl #toolgate::sandbox::TrustedDir for #name {
                    fn config() -> #toolgate::sandbox::DirConfig { ::core::unreachable!() }
                }

                impl #toolgate::sandbox::TrustedCommand for #name {
                    type Dir = Self;

                    fn config() -> #toolgate::sandbox::CommandConfig { ::core::unreachable!() }
                }
            };
        }
    };
    let checks = endpoints
        .iter()
        .map(|endpoint| runtime.check("check_endpoint", endpoint));
    quote! {
        #[allow(dead_code)]
        #named
        #(#checks)*

        impl #toolgate::sandbox::TrustedCommand for #name {
            type Dir = #dir;

            fn config() -> #toolgate::sandbox::CommandConfig {
                #toolgate::sandbox::CommandConfig::new(#program) #(#settings)*
            }
        }
    }
}

fn parse(tokens: TokenStream) -> Result<Command> {
    let mut program = None;
    let mut dir = None;
    let mut endpoints = Vec::new();
    let mut settings = Vec::new();
    options::parse(tokens, OPTIONS, |name, given| {
        let method = format_ident!("{name}");
        match name {
            "program" => program = Some(one_program(given.value("\"git\"")?)?),
            "dir" => dir = Some(given.value("Workspace")?),
            "read" | "secret_env" => {
                let example = if name == "read" {
                    "[\"/opt/node\"]"
                } else {
                    "[\"API_TOKEN\"]"
                };
                let values = given.strings(example)?;
                settings.push(quote!(#(.#method(#values))*));
            }
            "env" => {
                for (variable, value) in given.list("[(\"CI\", \"true\")]", pair)? {
                    settings.push(quote!(.env(#variable, #value)));
                }
            }
            "endpoints" | "queries" => {
                let entries = given.strings("[\"https://github.com/{*rest}\"]")?;
                settings.push(quote!(.#method(&[#(#entries),*] as &[&str])));
                endpoints.extend(entries);
            }
            "timeout" => {
                let timeout = given.duration()?;
                settings.push(quote!(.timeout(#timeout)));
            }
            "max_memory_bytes" | "max_output_bytes" => {
                let limit: LitInt = given.value("1_000_000_000")?;
                settings.push(quote!(.#method(#limit)));
            }
            _ => unreachable!("`{name}` is in OPTIONS, and has no arm"),
        }
        Ok(())
    })?;
    let missing = |problem: &str| Error::new(Span::call_site(), problem);
    Ok(Command {
        program: program
            .ok_or_else(|| missing("`program` is required; write `program = \"git\"`"))?,
        dir: dir.ok_or_else(|| {
            missing(
                "`dir` is required; write `dir = Workspace`, where that type has `#[trusted_dir]`",
            )
        })?,
        endpoints,
        settings,
    })
}

/// No shell splits it, so `"git status"` would name a program that does not exist.
fn one_program(program: LitStr) -> Result<LitStr> {
    let text = program.value();
    if text.is_empty() || (text.contains(' ') && !text.contains('/')) {
        return Err(Error::new(
            program.span(),
            "name only the program, and give its arguments in the tool with `.args([..])`",
        ));
    }
    Ok(program)
}

fn pair(input: ParseStream<'_>) -> Result<(LitStr, LitStr)> {
    let pair;
    parenthesized!(pair in input);
    let name = pair.parse()?;
    pair.parse::<Token![,]>()?;
    Ok((name, pair.parse()?))
}
