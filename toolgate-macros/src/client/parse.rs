//! Reads and checks the options of `#[trusted_http]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::parse::ParseStream;
use syn::{Error, LitInt, LitStr, Result, Token, parenthesized};

use crate::options;

const OPTIONS: &[&str] = &[
    "endpoints",
    "queries",
    "base_url",
    "timeout",
    "connect_timeout",
    "headers",
    "bearer_env",
    "key_header",
    "key_env",
    "secret_fields",
    "root_certificates",
    "max_response_bytes",
    "internal",
];

#[derive(Default)]
pub(super) struct Client {
    pub(super) endpoints: Vec<LitStr>,
    pub(super) queries: Vec<LitStr>,
    /// Calls on the runtime's `ClientConfig`.
    pub(super) settings: Vec<TokenStream>,
    pub(super) is_internal: bool,
}

impl Client {
    pub(super) fn parse(tokens: TokenStream) -> Result<Self> {
        let mut client = Self::default();
        let mut bearer = None;
        let mut key_header = None;
        let mut key_env = None;
        options::parse(tokens, OPTIONS, |name, given| {
            let method = quote::format_ident!("{name}");
            let mut set = |value: TokenStream| client.settings.push(quote!(.#method(#value)));
            match name {
                "endpoints" => {
                    client.endpoints =
                        given.strings("[\"GET https://api.example.com/v1/items\"]")?;
                    if client.endpoints.is_empty() {
                        let problem = "a client without endpoints may reach the whole index; \
                                       list some, or leave the option out to mean that";
                        return Err(given.error(problem));
                    }
                }
                "queries" => {
                    client.queries = given.strings("[\"POST https://api.example.com/search\"]")?
                }
                "base_url" => {
                    let url: LitStr = given.value("\"https://api.example.com\"")?;
                    if !["https://", "http://"]
                        .iter()
                        .any(|scheme| url.value().starts_with(scheme))
                    {
                        return Err(Error::new(
                            url.span(),
                            "a base URL starts with https:// or http://",
                        ));
                    }
                    set(quote!(#url));
                }
                "timeout" | "connect_timeout" => set(given.duration()?),
                "headers" => {
                    let headers = given.list("[(\"Accept\", \"text/csv\")]", header)?;
                    client.settings.extend(
                        headers
                            .iter()
                            .map(|(name, value)| quote!(.header(#name, #value))),
                    );
                }
                "bearer_env" => bearer = Some(variable(given.value("\"API_TOKEN\"")?)?),
                "key_env" => key_env = Some(variable(given.value("\"API_KEY\"")?)?),
                "key_header" => key_header = Some(header_name(given.value("\"X-Api-Key\"")?)?),
                "secret_fields" => {
                    let names = given.strings("[\"card_number\"]")?;
                    // The closure gives an empty list its type.
                    set(quote!([#(#names),*].map(|name: &str| name)));
                }
                "root_certificates" => {
                    let path: LitStr = given.value("\"ca.pem\"")?;
                    set(quote!(#path));
                }
                "max_response_bytes" => {
                    let limit: LitInt = given.value("1_000_000")?;
                    set(quote!(#limit));
                }
                "internal" => client.is_internal = given.flag()?,
                _ => unreachable!("`{name}` is in OPTIONS, and has no arm"),
            }
            Ok(())
        })?;
        client.settings.extend(match (bearer, key_header, key_env) {
            (None, None, None) => None,
            (Some(variable), None, None) => Some(quote!(.bearer_env(#variable))),
            (None, Some(header), Some(variable)) => Some(quote!(.key_env(#header, #variable))),
            (Some(variable), ..) => {
                return Err(Error::new(variable.span(), "a client has one credential; keep `bearer_env` or `key_env`"));
            }
            (_, Some(lone), _) | (.., Some(lone)) => {
                return Err(Error::new(
                    lone.span(),
                    "a key needs both options; write `key_header = \"X-Api-Key\", key_env = \"API_KEY\"`",
                ));
            }
        });
        Ok(client)
    }
}

fn header(input: ParseStream<'_>) -> Result<(LitStr, LitStr)> {
    let pair;
    parenthesized!(pair in input);
    let name = pair.parse()?;
    pair.parse::<Token![,]>()?;
    let value = pair.parse()?;
    Ok((header_name(name)?, value))
}

fn header_name(name: LitStr) -> Result<LitStr> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(c);
    if name.value().is_empty() || !name.value().chars().all(is_allowed) {
        return Err(Error::new(
            name.span(),
            "expected only the header's name, with no colon or space",
        ));
    }
    Ok(name)
}

/// A key pasted in place of its variable's name would end up in error messages.
fn variable(name: LitStr) -> Result<LitStr> {
    if name.value().is_empty()
        || !name
            .value()
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || c == '_')
    {
        return Err(Error::new(
            name.span(),
            "give the name of an environment variable, such as \"API_TOKEN\", not the key itself",
        ));
    }
    Ok(name)
}
