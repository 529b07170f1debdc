//! Emits a tool: the function as it was, a struct of the same name, and a thin bridge to the runtime.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens as _, format_ident, quote, quote_spanned};
use syn::ext::IdentExt as _;
use syn::spanned::Spanned as _;
use syn::{Error, Expr, ExprLit, FnArg, Ident, ItemFn, Lit, ReturnType, Signature, Type};

use super::ast::{Argument, Parameter, Passing, Tool, Trust, is_one_of};
use super::list::method_key;
use super::marks;
use crate::runtime::Runtime;

pub(super) fn tool(tool: &Tool, function: &ItemFn) -> TokenStream {
    let runtime = Runtime::find();
    let toolgate = runtime.path();
    let ident = &function.sig.ident;
    let (body, checks) = builder(&runtime, tool, function, None);
    let item = item(&runtime, function, &body);
    quote! {
        #item
        #checks
        #toolgate::__private::inventory::submit!(#toolgate::__private::Registration::new::<#ident>(<#ident as #toolgate::__private::ToolFn>::tool));
    }
}

/// The same for a method of `owner`, which stays in its block.
pub(super) fn method(tool: &Tool, function: &ItemFn, owner: &Type) -> TokenStream {
    let runtime = Runtime::find();
    let toolgate = runtime.path();
    let ident = &function.sig.ident;
    let key = method_key(ident);
    let (body, checks) = builder(&runtime, tool, function, Some(owner));
    let item = method_item(&runtime, ident, owner, &body);
    quote! {
        #item
        #checks
        #toolgate::__private::inventory::submit!(#toolgate::__private::Registration::new::<#owner>(<#owner as #toolgate::__private::ToolMethod<#key>>::tool));
    }
}

/// The body of the function that builds the tool, and the items that check its literals.
fn builder(
    runtime: &Runtime,
    tool: &Tool,
    function: &ItemFn,
    owner: Option<&Type>,
) -> (TokenStream, TokenStream) {
    let ident = &function.sig.ident;
    let toolgate = runtime.path();
    let Tool {
        name,
        description,
        side_effects,
        idempotent,
        ..
    } = tool;
    let checks = side_effects
        .iter()
        .map(|label| runtime.check("check_label", label))
        .chain(marks::kinds(tool).map(|kind| runtime.check("check_kind", kind)))
        .chain([runtime.check("check_name", name)]);
    let marks = marks::statements(tool);
    let destinations = tool
        .arguments()
        .filter(|argument| argument.destination.is_some())
        .map(|argument| &argument.name);
    let trust = match &tool.trusted_output {
        Trust::Whole(whole) => quote!(Whole(#whole)),
        Trust::Paths(paths) => quote!(Paths(::std::vec![#(#paths.into()),*])),
    };
    let description = description
        .as_ref()
        .map_or_else(|| quote!(""), |text| quote!(#text.trim()));
    let timeout = tool.timeout.iter();
    let endpoints = tool.endpoints.as_ref().map(|entries| {
        let checks = entries.iter().map(|entry| runtime.check("check_endpoint", entry));
        quote!(.map(|tool| { #(#checks)* tool.endpoints(#toolgate::__private::endpoints(&[#(#entries),*])) }))
    });
    let group = group(runtime, tool);
    let parameters = parameters(runtime, tool);
    let (needs, entry) = entry(runtime, tool, function, owner);
    // The call is spanned so that the location which it records is the function's.
    let at_function = runtime.at(ident.span());
    let parts = quote!(__spec, __parameters, __needs, #entry);
    let assemble = quote_spanned!(ident.span()=> #at_function::Tool::from_function(#parts));
    let body = quote! {
        static TOOL: ::std::sync::OnceLock<#toolgate::__private::Built> = ::std::sync::OnceLock::new();
        #group
        #toolgate::__private::once(&TOOL, || {
            let mut __spec = #toolgate::ToolSpec::new(#name, #description, #toolgate::serde_json::Value::Null, &[#(#side_effects),*]);
            __spec.destinations = ::std::vec![#(#destinations.into()),*];
            __spec.trusted_output = #toolgate::__private::Trust::#trust;
            __spec.idempotent = #idempotent;
            #marks
            let __parameters = #parameters;
            #needs
            #assemble #(.map(|tool| tool.timeout(#timeout)))* #endpoints
        })
    };
    (body, quote!(#(#checks)*))
}

/// After an error the function and its struct are still there, so that their uses add no errors of their own.
pub(super) fn fallback(error: Error, function: &ItemFn) -> TokenStream {
    let item = item(&Runtime::find(), function, &quote!(::core::unreachable!()));
    [error.into_compile_error(), item].into_iter().collect()
}

pub(super) fn method_fallback(error: Error, name: &Ident, owner: &Type) -> TokenStream {
    let item = method_item(
        &Runtime::find(),
        name,
        owner,
        &quote!(::core::unreachable!()),
    );
    [error.into_compile_error(), item].into_iter().collect()
}

/// Within an `impl` block nothing but the function can stand.
pub(super) fn misplaced(error: Error, function: &ItemFn) -> TokenStream {
    [error.into_compile_error(), plain(function)]
        .into_iter()
        .collect()
}

fn method_item(runtime: &Runtime, name: &Ident, owner: &Type, body: &TokenStream) -> TokenStream {
    let toolgate = runtime.path();
    let key = method_key(name);
    quote! {
        #[automatically_derived]
        #[diagnostic::do_not_recommend]
        impl #toolgate::__private::ToolMethod<#key> for #owner {
            fn tool() -> ::core::result::Result<#toolgate::Tool, #toolgate::InvalidTool> {
                #body
            }
        }
    }
}

fn item(runtime: &Runtime, function: &ItemFn, body: &TokenStream) -> TokenStream {
    let toolgate = runtime.path();
    let ident = &function.sig.ident;
    let visibility = &function.vis;
    let plain = plain(function);
    quote! {
        #plain

        #[doc(hidden)]
        #[allow(non_camel_case_types, dead_code)]
        #visibility struct #ident {}

        #[automatically_derived]
        impl #toolgate::__private::ToolFn for #ident {
            fn tool() -> ::core::result::Result<#toolgate::Tool, #toolgate::InvalidTool> {
                #body
            }
        }
    }
}

fn plain(function: &ItemFn) -> TokenStream {
    let mut function = function.clone();
    strip_parameter_attributes(&mut function.sig);
    quote!(#function)
}

/// Takes out the attributes that Rust does not allow on parameters.
pub(super) fn strip_parameter_attributes(signature: &mut Signature) {
    for input in &mut signature.inputs {
        if let FnArg::Typed(typed) = input {
            typed.attrs.retain(|attribute| {
                !is_one_of(
                    attribute,
                    &[
                        "doc",
                        "serde",
                        "schemars",
                        "validate",
                        "inject",
                        "destination",
                        "recipient",
                        "default",
                    ],
                )
            });
        }
    }
}

/// The struct of the parameters that need derives, if any does. The others share the runtime's code for their type.
fn group(runtime: &Runtime, tool: &Tool) -> Option<TokenStream> {
    let toolgate = runtime.path();
    let derive = runtime.derive(&["Serialize", "Deserialize"]);
    let mut fields = Vec::new();
    let mut statements = Vec::new();
    let mut bounds = Vec::new();
    for (index, argument) in tool
        .arguments()
        .filter(|argument| argument.needs_derive())
        .enumerate()
    {
        let Argument {
            ident,
            name,
            owned,
            default,
            description,
            attributes,
            is_renamed,
            ..
        } = argument;
        let rename = (!is_renamed).then(|| quote!(#[serde(rename = #name)]));
        let description = description
            .as_ref()
            .map(|description| quote!(#[doc = #description]));
        let mut default_attribute = None;
        if let Some(value) = default {
            let make = format_ident!("__default{index}");
            let is_text = matches!(
                value,
                Expr::Lit(ExprLit {
                    lit: Lit::Str(_),
                    ..
                })
            );
            let value = if is_text {
                quote!(::core::convert::Into::into(#value))
            } else {
                quote!(#value)
            };
            statements.push(quote!(fn #make() -> #owned { #value }));
            let make = make.to_string();
            default_attribute = Some(quote!(#[serde(default = #make)]));
        }
        if argument.has_default {
            statements.push(quote!(#toolgate::__private::has_default::<#owned>();));
        }
        if !argument.has_serializer {
            // A bound with `for` may be false, and then the struct is simply not `Serialize`.
            let alias = format_ident!("__Type{index}");
            statements.push(quote!(type #alias = #owned;));
            bounds.push(quote!(for<'__any> #alias: #toolgate::serde::Serialize));
        }
        fields.push(quote!(#description #rename #default_attribute #(#attributes)* #ident: #owned));
    }
    let bounds = quote!(#(#bounds),*).to_string();
    let group = quote!(#(#statements)* #derive #[serde(bound(serialize = #bounds))] struct __Group { #(#fields),* });
    (!fields.is_empty()).then_some(group)
}

/// What the runtime decodes as one value.
#[derive(Clone, Copy)]
enum Decoded<'a> {
    Single(&'a Argument),
    /// All the arguments that need derives.
    Group,
}

impl Decoded<'_> {
    fn ty(self) -> TokenStream {
        match self {
            Self::Single(argument) => argument.owned.to_token_stream(),
            Self::Group => quote!(__Group),
        }
    }

    /// The local that holds it.
    fn local(self) -> Ident {
        let name = match self {
            Self::Single(argument) => format!("__value{}", argument.ident.unraw()),
            Self::Group => "__group".into(),
        };
        Ident::new(&name, Span::call_site())
    }
}

/// The values that the runtime decodes, in order. The group takes its first member's place.
fn decoded(tool: &Tool) -> Vec<Decoded<'_>> {
    let mut values = Vec::new();
    let mut has_group = false;
    for argument in tool.arguments() {
        if !argument.needs_derive() {
            values.push(Decoded::Single(argument));
        } else if !has_group {
            values.push(Decoded::Group);
            has_group = true;
        }
    }
    values
}

/// An expression for the list of the runtime's `Parameter`s.
fn parameters(runtime: &Runtime, tool: &Tool) -> TokenStream {
    let toolgate = runtime.path();
    let parameters = decoded(tool).into_iter().map(|value| {
        let ty = value.ty();
        let parameter = match value {
            Decoded::Single(Argument { name, owned, description, .. }) => {
                let description = description.clone().unwrap_or_else(|| quote!(""));
                quote!(#toolgate::__private::parameter::<#owned>(#name, #description))
            }
            Decoded::Group => {
                let names = tool.arguments().map(|argument| &argument.name);
                let members = tool.arguments().filter(|argument| argument.needs_derive());
                let types = members.clone().map(|member| &member.owned);
                let is_plain = members.clone().all(|member| !member.has_deserializer);
                let read_as = if is_plain { quote!((#(#types,)*)) } else { quote!(__Group) };
                quote!(#toolgate::__private::Parameter::group::<__Group, #read_as>(&[#(#names),*]))
            }
        };
        quote!(#parameter.serialized_by((&::core::marker::PhantomData::<#ty>).toolgate_serializer()))
    });
    quote!({
        #[allow(unused_imports)]
        use #toolgate::__private::{NotSerializable as _, Serializable as _};
        ::std::vec![#(#parameters),*]
    })
}

/// Statements that gather what the tool injects, and the closure that spends a permit on the function.
fn entry(
    runtime: &Runtime,
    tool: &Tool,
    function: &ItemFn,
    owner: Option<&Type>,
) -> (TokenStream, TokenStream) {
    let toolgate = runtime.path();
    let ident = &function.sig.ident;
    let mut declared = Vec::new();
    let mut injected = Vec::new();
    let mut passed = Vec::new();
    for (index, parameter) in tool.parameters.iter().enumerate() {
        let value = match parameter {
            Parameter::Receiver => {
                let state = quote!(#toolgate::State<#owner>);
                declared.push(quote!(__needs.add::<#state>();));
                injected.push(quote!(let __this = __context.take::<#state>()?;));
                quote!(&*__this)
            }
            Parameter::Injected(ty) => {
                let local = format_ident!("__injected{index}");
                declared.push(quote!(__needs.add::<#ty>();));
                injected.push(quote!(let #local = __context.take::<#ty>()?;));
                quote!(#local)
            }
            Parameter::Argument(argument) => {
                let value = if argument.needs_derive() {
                    let group = Decoded::Group.local();
                    let field = &argument.ident;
                    quote!(#group.#field)
                } else {
                    Decoded::Single(argument).local().to_token_stream()
                };
                match argument.passing {
                    Passing::Value => value,
                    Passing::Reference => quote!(&#value),
                    Passing::OptionalReference => {
                        quote!(#value.as_ref().map(::std::borrow::Borrow::borrow))
                    }
                }
            }
        };
        passed.push(value);
    }
    let returns = match &function.sig.output {
        ReturnType::Type(_, ty) => ty.span(),
        ReturnType::Default => Span::call_site(),
    };
    let at_return = runtime.at(returns);
    // A local has one span wherever it is used, since the user's spans may have the hygiene of a `macro_rules!`.
    let returned = Ident::new("__returned", returns);
    let permit = Ident::new("__permit", Span::call_site());
    let output = quote_spanned! {returns=>
        #[allow(unused_imports)]
        use #at_return::__private::{FallibleKind as _, PlainKind as _};
        let __kind = (&#returned).toolgate_kind();
        #at_return::__private::Returned::output(#returned, __kind)
    };
    let callee = match owner {
        Some(owner) => quote!(<#owner>::#ident),
        None => quote!(#ident),
    };
    let run = match function.sig.asyncness {
        Some(_) => quote!(let #returned = #callee(#(#passed),*).await; #output),
        None => {
            quote!(#toolgate::__private::blocking(move || { let #returned = #callee(#(#passed),*); #output }).await)
        }
    };
    let taken = decoded(tool).into_iter().map(|value| {
        let local = value.local();
        let ty = value.ty();
        quote!(#[allow(non_snake_case)] let #local = __arguments.take::<#ty>()?;)
    });
    let future = quote!(async move {
        #[allow(unused_mut)]
        let (mut __arguments, __context) = #permit.open::<#toolgate::__private::Arguments>()?;
        #(#taken)*
        #(#injected)*
        #run
    });
    let at_function = runtime.at(ident.span());
    let entry = quote_spanned!(ident.span()=> |#permit| #at_function::__private::tool_must_be_send(#future));
    let needs = quote! {
        #[allow(unused_mut)]
        let mut __needs = <#toolgate::__private::Needs as ::core::default::Default>::default();
        #(#declared)*
    };
    (needs, entry)
}
