//! Chooses the form in which each tool's schema is sent.

use serde_json::{Value, json};

use super::schemas::OfferedTools;
use super::wire::{Dialect, Strict, WireSchema};
use crate::guard::Tool;
use crate::tool::Ordered;

/// What one request to Anthropic may hold in strict mode. The last two are half of its limits, and the other half is
/// for the output's schema.
const STRICT_TOOLS: usize = 20;
const STRICT_OPTIONAL: usize = 12;
const STRICT_UNIONS: usize = 8;

/// The forms of a schema, from the one that says most to the one that no provider can refuse.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Default)]
pub(super) enum SchemaForm {
    /// The provider enforces it.
    #[default]
    Strict,
    Loose,
    /// It has only the commonest keywords.
    Basic,
    /// The model reads it as text.
    Described,
}

impl SchemaForm {
    pub(super) fn plainer(self) -> Option<Self> {
        match self {
            Self::Strict => Some(Self::Loose),
            Self::Loose => Some(Self::Basic),
            Self::Basic => Some(Self::Described),
            Self::Described => None,
        }
    }
}

/// A tool as it is sent.
pub struct Offer<'a> {
    pub(super) tool: &'a Tool,
    pub(super) description: String,
    pub(super) schema: Value,
    pub(super) form: SchemaForm,
}

/// What is left of Anthropic's limits on strict mode.
struct Budget {
    tools: usize,
    optional: usize,
    unions: usize,
}

impl Budget {
    const WHOLE: Self = Self {
        tools: STRICT_TOOLS,
        optional: STRICT_OPTIONAL,
        unions: STRICT_UNIONS,
    };

    fn spend<'a>(
        &mut self,
        schema: &'a WireSchema,
        dialect: Dialect,
    ) -> Result<&'a Strict, &'a str> {
        let strict = schema.strict(dialect)?;
        if dialect == Dialect::Anthropic {
            if self.tools == 0 || strict.optional > self.optional || strict.unions > self.unions {
                return Err("a request can hold no more in strict mode");
            }
            self.tools -= 1;
            self.optional -= strict.optional;
            self.unions -= strict.unions;
        }
        Ok(strict)
    }
}

/// Each tool in the best form that it has, and that `allowed` leaves it.
pub(super) fn offers<'a>(
    offered: &OfferedTools,
    tools: &'a [Tool],
    dialect: Dialect,
    allowed: impl Fn(&Tool) -> SchemaForm,
) -> Vec<Offer<'a>> {
    let mut budget = Budget::WHOLE;
    let mut offers = Vec::new();
    for tool in tools {
        let declared = offered.wire_schema(tool);
        let mut description = tool.spec().description.clone();
        let (form, mut schema) = match allowed(tool) {
            SchemaForm::Strict => match budget.spend(declared, dialect) {
                Ok(strict) => (SchemaForm::Strict, strict.schema.clone()),
                Err(why) => {
                    tracing::info!(
                        "`{}` is sent without strict mode, because {why}",
                        tool.spec().name
                    );
                    (SchemaForm::Loose, declared.loose().clone())
                }
            },
            SchemaForm::Loose => (SchemaForm::Loose, declared.loose().clone()),
            SchemaForm::Basic => (SchemaForm::Basic, declared.basic()),
            SchemaForm::Described => {
                description += &format!(
                    "\n\nIts arguments follow this JSON Schema: {}",
                    Ordered(declared.loose())
                );
                (
                    SchemaForm::Described,
                    json!({"type": "object", "properties": {}}),
                )
            }
        };
        if dialect == Dialect::Anthropic {
            declared.renaming().apply(&mut schema);
        }
        offers.push(Offer {
            tool,
            description,
            schema,
            form,
        });
    }
    offers
}

/// The schema of an answer and its form, unless it is left to the instructions, which always give it.
pub(super) fn output(
    schema: &WireSchema,
    dialect: Dialect,
    allowed: SchemaForm,
) -> Option<(&Value, SchemaForm)> {
    if allowed == SchemaForm::Strict {
        let mut budget = Budget::WHOLE;
        match budget.spend(schema, dialect) {
            Ok(strict) => return Some((&strict.schema, SchemaForm::Strict)),
            Err(why) => {
                tracing::info!("the output's schema is sent without strict mode, because {why}")
            }
        }
    }
    // Anthropic takes a format only to enforce it.
    (allowed <= SchemaForm::Loose && dialect == Dialect::OpenAi)
        .then(|| (schema.loose(), SchemaForm::Loose))
}
