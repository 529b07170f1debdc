//! The functions that toolgate adds to CEL.

use std::path::{Component, PathBuf};
use std::sync::{Arc, LazyLock};

use cel::common::ast::operators as op;
use cel::common::types::{CelDouble, CelInt, CelList, CelNull, CelUInt};
use cel::common::value::{CowVal, Val};
use cel::{Context, DeclarationError, Env, ExecutionError, FunctionContext, RuntimeOptions};
use url::Url;

/// How many times the loops of one condition may go round.
const MAX_ITERATIONS: u64 = 100_000;

/// Each helper's name, with the names of its arguments.
pub(super) const HELPERS: &[(&str, &[&str])] =
    &[("under", &["path", "folder"]), ("host", &["url"]), ("domain", &["address"])];
pub(super) const ARITHMETIC: &[&str] = &[op::ADD, op::SUBSTRACT, op::MULTIPLY, op::DIVIDE, op::MODULO];
pub(super) const OR_EMPTY: &str = "@or_empty";

type Outcome<'c, 'v> = Result<CowVal<'c, 'v>, ExecutionError>;
type Function = Box<dyn for<'c, 'v> Fn(&mut FunctionContext<'c, 'v>) -> Outcome<'c, 'v> + Send + Sync>;

pub(super) static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    env.add_extension(cel::extensions::strings).expect("the string functions do not clash with the standard ones");
    env.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS).with_interrupt_check_frequency(16));
    Arc::new(env)
});

pub(super) static CONTEXT: LazyLock<Context<'static, 'static>> =
    LazyLock::new(|| context().expect("toolgate's functions do not clash with CEL's"));

fn context() -> Result<Context<'static, 'static>, DeclarationError> {
    let failed = |name: &'static str| move |problem: &str| ExecutionError::function_error(name, problem);
    let mut context = Context::with_env(ENV.clone());
    context.add_function("under", move |path: Arc<String>, folder: Arc<String>| {
        under(&path, &folder).map_err(failed("under"))
    })?;
    context.add_function("host", move |url: Arc<String>| host(&url).map(cel::Value::from).map_err(failed("host")))?;
    context.add_function("domain", move |address: Arc<String>| {
        domain(&address).map(cel::Value::from).map_err(failed("domain"))
    })?;
    context.add_function(OR_EMPTY, Box::new(or_empty) as Function)?;
    for operator in ARITHMETIC {
        context.add_function(&format!("@{operator}"), Box::new(arithmetic) as Function)?;
    }
    Ok(context)
}

fn or_empty<'c, 'v>(call: &mut FunctionContext<'c, 'v>) -> Outcome<'c, 'v> {
    let value = call.args.pop().filter(|value| !is_null(value.as_ref()));
    Ok(value.unwrap_or_else(|| CowVal::owned(CelList::from(Vec::new()))))
}

fn is_null(value: &dyn Val) -> bool {
    value.downcast_ref::<CelNull>().is_some()
}

/// CEL's own arithmetic, once both numbers have one type. A list that was left out adds nothing.
fn arithmetic<'c, 'v>(call: &mut FunctionContext<'c, 'v>) -> Outcome<'c, 'v> {
    let operator = &call.name[1..];
    let (Some(right), Some(left)) = (call.args.pop(), call.args.pop()) else {
        return Err(ExecutionError::invalid_argument_count(2, 0));
    };
    let is_listed = |value: &dyn Val| is_null(value) || value.downcast_ref::<CelList>().is_some();
    if operator == op::ADD && is_listed(left.as_ref()) && is_listed(right.as_ref()) {
        match (is_null(left.as_ref()), is_null(right.as_ref())) {
            (true, _) => return Ok(right),
            (_, true) => return Ok(left),
            _ => {}
        }
    }
    let as_double = [&left, &right].iter().any(|value| value.downcast_ref::<CelDouble>().is_some());
    let (left, right) = (widen(left, as_double), widen(right, as_double));
    let (left, right) = (left.as_ref(), right.as_ref());
    let result = match operator {
        op::ADD => left.as_adder().map(|left| left.add(right)),
        op::SUBSTRACT => left.as_subtractor().map(|left| left.sub(right)),
        op::MULTIPLY => left.as_multiplier().map(|left| left.mul(right)),
        op::DIVIDE => left.as_divider().map(|left| left.div(right)),
        _ => match (left.downcast_ref::<CelDouble>(), right.downcast_ref::<CelDouble>()) {
            (Some(left), Some(right)) if *right.inner() != 0.0 => {
                Some(Ok(CowVal::owned(CelDouble::from(left.inner() % right.inner()))))
            }
            _ => left.as_modder().map(|left| left.modulo(right)),
        },
    };
    let mismatch = || format!("it does not take {} and {}", left.get_type().name(), right.get_type().name());
    let result = result.ok_or_else(|| ExecutionError::function_error(operator, mismatch()))??;
    // Comparing with NaN is always false, which would let a call past a `deny` rule.
    if result.downcast_ref::<CelDouble>().is_some_and(|number| number.inner().is_nan()) {
        return Err(ExecutionError::function_error(operator, "the result is not a number"));
    }
    Ok(CowVal::Owned(result.into_owned()))
}

fn widen<'c, 'v>(value: CowVal<'c, 'v>, as_double: bool) -> CowVal<'c, 'v> {
    let signed = value.downcast_ref::<CelInt>().map(|number| i128::from(*number.inner()));
    let Some(number) = signed.or_else(|| value.downcast_ref::<CelUInt>().map(|number| i128::from(*number.inner())))
    else {
        return value;
    };
    match i64::try_from(number) {
        _ if as_double => CowVal::owned(CelDouble::from(number as f64)),
        Ok(number) if signed.is_none() => CowVal::owned(CelInt::from(number)),
        _ => value,
    }
}

/// Whether `path` is `folder` or lies inside it, once both are absolute and `..` is resolved.
fn under(path: &str, folder: &str) -> Result<bool, &'static str> {
    let resolve = |path: &str| -> Result<PathBuf, &'static str> {
        if path.starts_with('~') {
            return Err("a path that starts with `~` means one thing to a shell and another to a program");
        }
        let mut resolved = PathBuf::new();
        for part in std::path::absolute(path).map_err(|_| "a path is empty")?.components() {
            match part {
                Component::ParentDir => drop(resolved.pop()),
                part => resolved.push(part),
            }
        }
        Ok(resolved)
    };
    Ok(resolve(path)?.starts_with(resolve(folder)?))
}

const NETWORK_SCHEMES: [&str; 9] = ["http", "https", "ws", "wss", "ftp", "ftps", "sftp", "ssh", "git"];

/// The host that a client would connect to, in lower case.
fn host(url: &str) -> Result<String, &'static str> {
    // In `file:x@example.com/etc`, what would pass for a user's name is a scheme to a client.
    let is_bare = |guess: &Url| !url.contains("://") && guess.username().is_empty() && guess.password().is_none();
    let bare = || Url::parse(&format!("https://{url}")).ok().filter(is_bare);
    let parsed = Url::parse(url).ok().filter(Url::has_host).or_else(bare);
    // Other schemes, such as `file` and `javascript`, may spell a host and connect to none.
    let parsed = parsed.filter(|url| NETWORK_SCHEMES.contains(&url.scheme()));
    let host =
        parsed.as_ref().and_then(Url::host_str).ok_or("that is not a URL with a host and a scheme such as https")?;
    Ok(host.trim_end_matches('.').to_ascii_lowercase())
}

/// The domain of one mail address, in lower case. Anything that a mailer might read as two is an error.
fn domain(address: &str) -> Result<String, &'static str> {
    let bare = address
        .trim()
        .strip_suffix('>')
        .and_then(|named| named.rsplit_once('<'))
        .map_or(address.trim(), |(_, bare)| bare);
    let is_one =
        address.matches('@').count() == 1 && !bare.contains(|c: char| c.is_whitespace() || ",;<>()\"%!".contains(c));
    let (_, domain) = bare.split_once('@').filter(|_| is_one).ok_or("that is not one mail address")?;
    let host = url::Host::parse(domain).map_err(|_| "the address has no valid domain")?;
    Ok(host.to_string().trim_end_matches('.').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_that_connects_nowhere_has_no_host() {
        for url in ["file:x@a.test/../../etc/passwd", "file://a.test/etc/passwd", "javascript://a.test/%0aalert(1)"] {
            assert!(host(url).is_err(), "{url}");
        }
    }

    #[test]
    fn paths_are_compared_by_component_after_dots() {
        for (path, inside) in [
            ("/data/a/../b", true),
            ("/data", true),
            ("/data/../etc", false),
            ("/database", false),
            ("/../data/x", true),
        ] {
            assert_eq!(under(path, "/data/"), Ok(inside), "{path}");
        }
        assert_eq!(under(&format!("{}etc/passwd", "../".repeat(40)), "/etc"), Ok(true));
        assert_eq!(under("scratch/a", "./scratch"), Ok(true));
    }

    #[test]
    fn the_host_is_the_one_that_is_connected_to() {
        for url in [
            "https://good.com@EVIL.test./x",
            "https://evil.test\\@good.com",
            "evil.test/good.com",
            "https://evil.test#@good.com",
        ] {
            assert_eq!(host(url).as_deref(), Ok("evil.test"), "{url}");
        }
        assert!(host("file:///etc/passwd").is_err());
    }

    #[test]
    fn only_one_address_has_a_domain() {
        assert_eq!(domain("Bob <Bob@Corp.Example>").as_deref(), Ok("corp.example"));
        for address in
            ["a@evil.test, b@corp.example", "a@evil.test <b@corp.example>", "a%evil.test@corp.example", "bob"]
        {
            assert!(domain(address).is_err(), "{address}");
        }
    }
}
