//! Compiles and runs the code in the README and the manual.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!(concat!("../", $path))]
        mod $name {}
    )*};
}

pages! {
    policy: "docs/policy.md",
    approvals: "docs/approvals.md",
    claims: "docs/claims.md",
    http: "docs/http.md",
    journal: "docs/journal.md",
}
