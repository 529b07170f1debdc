//! Reads a name, a role, groups and a tenant from a provider's claims.

use std::str::FromStr;

use serde::Serialize;
use serde_json::{Map, Value};
use toolgate::journal::{Person, Role};
use toolgate::record::Digest;

/// The roles that a person can have, the greatest first.
const ROLES: [Role; 3] = [Role::Admin, Role::Approver, Role::Viewer];
/// The claims by which an application may know its users, the most readable first.
const ALIASES: [&str; 3] = ["email", "preferred_username", "sub"];
const MAX_ALIAS: usize = 512;

pub(super) type Claims = Map<String, Value>;

/// Whoever has `value` among their roles or groups gets `role`.
#[derive(Clone, PartialEq, Serialize)]
pub(super) struct RoleGrant {
    role: Role,
    value: String,
}

impl RoleGrant {
    /// A plain `admin` gives nothing by default, since in most organisations it is about something else.
    pub(super) fn or_defaults(given: Vec<Self>) -> Vec<Self> {
        if !given.is_empty() {
            return given;
        }
        let default = |role| Self {
            role,
            value: format!("toolgate-{role}"),
        };
        ROLES.map(default).into()
    }
}

impl FromStr for RoleGrant {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let (role, value) = text.split_once('=').unwrap_or_default();
        match role.parse() {
            Ok(role) if ROLES.contains(&role) && !value.is_empty() => Ok(Self {
                role,
                value: value.to_owned(),
            }),
            _ => Err("give viewer, approver or admin, and a value, such as approver=finance"),
        }
    }
}

/// Which claim says what.
#[derive(Serialize)]
pub(super) struct Mapping {
    pub(super) name: String,
    pub(super) roles: String,
    pub(super) groups: String,
    pub(super) tenant: Option<String>,
    pub(super) grants: Vec<RoleGrant>,
}

impl Mapping {
    /// The error is for the person who tried to sign in.
    pub(super) fn person(&self, claims: &Claims, provider: Digest) -> Result<Person, String> {
        let name = one_value(claims, &self.name)?;
        let is_verified = claims
            .get("email_verified")
            .is_some_and(|flag| flag == true || flag == "true");
        if self.name == "email" && !is_verified {
            return Err(format!(
                "the identity provider does not say that {name} is verified, so it cannot be your name here"
            ));
        }
        let groups = values(claims, &self.groups)?;
        let roles = values(claims, &self.roles)?;
        let is_granted = |role: &Role| {
            let mut grants = self.grants.iter().filter(|grant| grant.role == *role);
            grants.any(|grant| roles.contains(&grant.value) || groups.contains(&grant.value))
        };
        let Some(role) = ROLES.into_iter().find(is_granted) else {
            return Err(format!(
                "{name} has no role here, since neither the claim `{}` nor `{}` has a value that gives one; \
                 ask whoever runs this server",
                self.roles, self.groups
            ));
        };
        let mut person = Person::new(name, role, provider);
        person.groups = groups;
        if let Some(claim) = &self.tenant {
            person.tenant = Some(one_value(claims, claim)?.into());
        }
        let aliases = ALIASES
            .iter()
            .filter_map(|claim| one_value(claims, claim).ok());
        person.aliases = aliases.filter(|alias| alias.len() <= MAX_ALIAS).collect();
        Ok(person)
    }
}

/// A claim by its whole name, which may be a URL, or else by a path such as `realm_access.roles`.
fn find<'a>(claims: &'a Claims, name: &str) -> Option<&'a Value> {
    let by_path = || {
        let mut steps = name.split('.');
        let first = claims.get(steps.next()?)?;
        steps.try_fold(first, |value, step| value.get(step))
    };
    claims
        .get(name)
        .or_else(by_path)
        .filter(|value| !value.is_null())
}

fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) if !number.is_f64() => Some(number.to_string()),
        _ => None,
    }
}

fn values(claims: &Claims, name: &str) -> Result<Vec<String>, String> {
    let values = match find(claims, name) {
        // Entra ID leaves out a list that is too long, and says so here.
        None if claims
            .get("_claim_names")
            .is_some_and(|elsewhere| elsewhere.get(name).is_some()) =>
        {
            return Err(format!(
                "the identity provider left out the claim `{name}`; have it send fewer values"
            ));
        }
        None => Some(Vec::new()),
        Some(Value::Array(items)) => items.iter().map(text).collect(),
        Some(single) => text(single).map(|text| vec![text]),
    };
    values.ok_or_else(|| format!("the claim `{name}` is neither text nor a list of texts"))
}

fn one_value(claims: &Claims, name: &str) -> Result<String, String> {
    match &values(claims, name)?[..] {
        [value] if !value.trim().is_empty() => Ok(value.clone()),
        _ => Err(format!(
            "the identity provider must give one value for the claim `{name}`; ask whoever runs this server"
        )),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn mapping() -> Mapping {
        Mapping {
            name: "sub".into(),
            roles: "roles".into(),
            groups: "groups".into(),
            tenant: None,
            grants: RoleGrant::or_defaults(Vec::new()),
        }
    }

    fn read(mapping: &Mapping, claims: Value) -> Result<Person, String> {
        mapping.person(claims.as_object().unwrap(), Digest::default())
    }

    #[test]
    fn only_a_value_that_grants_a_role_gives_one_and_the_greatest_wins() {
        let role = |mapping: &Mapping, roles| {
            read(mapping, json!({"sub": "a", "roles": roles}))
                .map(|person| person.role)
                .ok()
        };
        let default = mapping();
        assert_eq!(
            role(&default, json!(["toolgate-viewer", "toolgate-admin"])),
            Some(Role::Admin)
        );
        assert_eq!(
            role(&default, json!("toolgate-approver")),
            Some(Role::Approver)
        );
        for roles in [
            json!(null),
            json!([]),
            json!(["admin"]),
            json!(["toolgate-check"]),
            json!({"toolgate-admin": false}),
        ] {
            assert_eq!(role(&default, roles), None);
        }
        let own = Mapping {
            grants: vec!["approver=cn=finance".parse().unwrap()],
            ..mapping()
        };
        assert_eq!(
            role(&own, json!(["cn=finance", "toolgate-admin"])),
            Some(Role::Approver)
        );
        assert!("check=x".parse::<RoleGrant>().is_err() && "admin=".parse::<RoleGrant>().is_err());
    }

    #[test]
    fn a_claim_is_found_by_its_whole_name_or_by_a_path() {
        let mapping = Mapping {
            roles: "realm_access.roles".into(),
            groups: "https://example.com/groups".into(),
            ..mapping()
        };
        let claims = json!({"sub": "a", "realm_access": {"roles": ["toolgate-viewer"]}, "https://example.com/groups": ["x", 7]});
        assert_eq!(read(&mapping, claims).unwrap().groups, ["x", "7"]);
    }

    #[test]
    fn an_unverified_address_a_doubtful_tenant_and_missing_groups_are_refused() {
        let mapping = Mapping {
            name: "email".into(),
            tenant: Some("org".into()),
            ..mapping()
        };
        let good = json!({"email": "a@example.com", "email_verified": true, "org": "acme", "roles": "toolgate-admin"});
        assert_eq!(
            read(&mapping, good.clone()).unwrap().tenant.as_deref(),
            Some("acme")
        );
        for (claim, value) in [
            ("email_verified", json!(false)),
            ("email_verified", json!(null)),
            ("org", json!(null)),
            ("org", json!(" ")),
            ("org", json!(["acme", "globex"])),
            ("_claim_names", json!({"groups": "src1"})),
        ] {
            let mut claims = good.clone();
            claims[claim] = value;
            assert!(read(&mapping, claims.clone()).is_err(), "{claims}");
        }
    }
}
