//! What models cost, in the currency of the prices that the user gave.

use std::fmt;

use rust_decimal::Decimal;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Usage, amount_of_float, float_of_amount, parse_amount};

const MILLION: u32 = 1_000_000;

/// An exact amount of money, in the currency of the prices. Its JSON is a string such as `"0.0125"`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost(pub(crate) Decimal);

impl Cost {
    /// The amount that a float was written as. `None` unless it is a number from zero up.
    pub fn new(amount: f64) -> Option<Self> {
        amount_of_float(amount)
            .filter(|amount| *amount >= Decimal::ZERO)
            .map(Self)
    }

    /// The nearest float.
    pub fn to_f64(self) -> f64 {
        float_of_amount(self.0)
    }

    /// An amount from its billionths, in which totals are kept.
    #[doc(hidden)]
    pub fn from_billionths(billionths: i64) -> Self {
        Self(Decimal::new(billionths, 9))
    }

    /// Its nearest number of billionths.
    #[doc(hidden)]
    pub fn billionths(self) -> i64 {
        let billionths = self.0.saturating_mul(1_000_000_000.into()).round();
        billionths.try_into().unwrap_or(i64::MAX)
    }
}

impl std::ops::AddAssign for Cost {
    fn add_assign(&mut self, more: Self) {
        self.0 = self.0.saturating_add(more.0);
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.normalize().fmt(f)
    }
}

impl Serialize for Cost {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Cost {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let amount = match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => parse_amount(&text),
            serde_json::Value::Number(number) => parse_amount(&number.to_string()),
            _ => None,
        };
        amount
            .filter(|amount| *amount >= Decimal::ZERO)
            .map(Self)
            .ok_or_else(|| serde::de::Error::custom("a cost is an amount from zero up"))
    }
}

/// What a model charges for a million tokens.
///
/// ```
/// # use toolgate_core::record::Price;
/// let price = Price::per_million_tokens(3.0, 15.0).cached(0.30).cache_write(3.75);
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct Price {
    input: f64,
    output: f64,
    cached: f64,
    cache_write: f64,
}

impl Price {
    /// The prices of input and of output. Reasoning counts as output.
    pub fn per_million_tokens(input: f64, output: f64) -> Self {
        Self {
            input,
            output,
            cached: input,
            cache_write: input,
        }
    }

    /// The price of input that comes from the provider's cache. By default it is that of other input.
    pub fn cached(self, cached: f64) -> Self {
        Self { cached, ..self }
    }

    /// The price of input that is put into that cache. By default it is that of other input.
    pub fn cache_write(self, cache_write: f64) -> Self {
        Self {
            cache_write,
            ..self
        }
    }

    /// What these tokens cost. `None` if a price is not a number from zero up.
    pub fn of(self, usage: Usage) -> Option<Cost> {
        let uncached = usage
            .input_tokens
            .saturating_sub(usage.cached_tokens)
            .saturating_sub(usage.cache_write_tokens);
        let mut total = Cost::default();
        for (price, tokens) in [
            (self.input, uncached),
            (self.cached, usage.cached_tokens),
            (self.cache_write, usage.cache_write_tokens),
            (self.output, usage.output_tokens),
        ] {
            let millions = Decimal::from(tokens) / Decimal::from(MILLION);
            total += Cost(Cost::new(price)?.0.saturating_mul(millions));
        }
        Some(total)
    }
}

/// What some turns have cost.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Spending {
    total: Cost,
    turns: u32,
    /// How many requests have their cost on record.
    charges: u32,
    has_unpriced: bool,
}

impl Spending {
    pub(super) fn add_turn(&mut self) {
        self.turns += 1;
    }

    pub(super) fn add_charge(&mut self, cost: Option<Cost>) {
        self.charges += 1;
        self.has_unpriced |= cost.is_none();
        self.total += cost.unwrap_or_default();
    }

    pub(super) fn plus(mut self, more: Self) -> Self {
        self.total += more.total;
        self.has_unpriced |= more.has_unpriced || more.charges < more.turns;
        self.turns += more.turns;
        self.charges += more.charges;
        self
    }

    /// The total of the turns that had a price.
    pub(super) fn priced(self) -> Cost {
        self.total
    }

    /// The total, if every turn had a price. A part must not pass for the whole.
    pub(super) fn known(self) -> Option<Cost> {
        let is_whole = self.charges > 0 && self.charges >= self.turns && !self.has_unpriced;
        is_whole.then_some(self.total)
    }
}
