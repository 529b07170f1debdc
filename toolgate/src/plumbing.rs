//! Helpers that any module may use, and that use none.

/// A variable's value, unless it is unset or blank.
pub(crate) fn env(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned())
        .filter(|value| !value.is_empty())
}

/// What a gate or a client is called unless it is given a name: its type's, without path or generic arguments.
pub(crate) fn short_type_name<T: ?Sized>() -> &'static str {
    let path = std::any::type_name::<T>()
        .split('<')
        .next()
        .unwrap_or_default();
    path.rsplit("::").next().unwrap_or(path)
}
