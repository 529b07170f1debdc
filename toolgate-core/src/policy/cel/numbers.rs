//! Arithmetic in conditions: types mix, money adds up as decimals, and a large integer keeps every digit.

use cel::ExecutionError;
use cel::common::ast::operators as op;
use cel::common::types::{CelDouble, CelInt, CelUInt};
use cel::common::value::Val;
use rust_decimal::Decimal;

use crate::record::{amount_of_float, float_of_amount};

/// From here on, doubles have gaps between whole numbers.
const FIRST_GAP: u64 = 1 << 53;

/// A number of any of CEL's three types.
#[derive(Debug, Clone, Copy)]
pub(super) enum Number {
    Whole(i128),
    Double(f64),
}

impl Number {
    pub(super) fn of(value: &dyn Val) -> Option<Self> {
        if let Some(number) = value.downcast_ref::<CelInt>() {
            return Some(Self::Whole((*number.inner()).into()));
        }
        if let Some(number) = value.downcast_ref::<CelUInt>() {
            return Some(Self::Whole((*number.inner()).into()));
        }
        value
            .downcast_ref::<CelDouble>()
            .map(|number| Self::Double(*number.inner()))
    }

    /// A double, unless that would round a whole number.
    ///
    /// CEL compares an integer with a double by rounding the integer. That is exact as long as every large whole
    /// number is an integer, so all numbers that a condition gets come through here or through [`Self::amount`].
    pub(super) fn double(value: f64) -> Self {
        let is_large = value.abs() >= FIRST_GAP as f64 && fits(value as i128);
        if is_large {
            Self::Whole(value as i128)
        } else {
            Self::Double(value)
        }
    }

    /// The same for a decimal.
    pub(super) fn amount(value: Decimal) -> Self {
        match i128::try_from(value) {
            Ok(whole)
                if value.is_integer()
                    && whole.unsigned_abs() >= FIRST_GAP.into()
                    && fits(whole) =>
            {
                Self::Whole(whole)
            }
            Ok(whole) if value.is_integer() => Self::Double(whole as f64),
            _ => Self::double(float_of_amount(value)),
        }
    }

    fn to_amount(self) -> Option<Decimal> {
        match self {
            Self::Whole(whole) => Decimal::try_from_i128_with_scale(whole, 0).ok(),
            Self::Double(double) if double.fract() == 0.0 && double.abs() < FIRST_GAP as f64 => {
                Some((double as i64).into())
            }
            Self::Double(double) => amount_of_float(double),
        }
    }

    fn to_double(self) -> f64 {
        match self {
            Self::Whole(whole) => whole as f64,
            Self::Double(double) => double,
        }
    }

    pub(super) fn into_val<'a>(self) -> Box<dyn Val + 'a> {
        match self {
            Self::Whole(whole) if let Ok(signed) = i64::try_from(whole) => {
                Box::new(CelInt::from(signed))
            }
            Self::Whole(whole) if let Ok(unsigned) = u64::try_from(whole) => {
                Box::new(CelUInt::from(unsigned))
            }
            other => Box::new(CelDouble::from(other.to_double())),
        }
    }

    /// Applies `+`, `-`, `*`, `/` or `%`.
    pub(super) fn apply(self, operator: &str, other: Self) -> Result<Self, ExecutionError> {
        let result = match (self, other) {
            (Self::Whole(left), Self::Whole(right)) => {
                as_integers(operator, left, right).map(Self::Whole)
            }
            _ => as_decimals(operator, self, other).or_else(|| as_doubles(operator, self, other)),
        };
        result.ok_or_else(|| {
            ExecutionError::function_error(operator, "the result is too large, or not a number")
        })
    }
}

/// Whether CEL has an integer type for it.
fn fits(whole: i128) -> bool {
    (i128::from(i64::MIN)..=i128::from(u64::MAX)).contains(&whole)
}

fn as_integers(operator: &str, left: i128, right: i128) -> Option<i128> {
    let result = match operator {
        op::ADD => left.checked_add(right),
        op::SUBSTRACT => left.checked_sub(right),
        op::MULTIPLY => left.checked_mul(right),
        op::DIVIDE => left.checked_div(right),
        _ => left.checked_rem(right),
    }?;
    // As in CEL, signed integers overflow and do not turn unsigned.
    let is_signed = |number: i128| i64::try_from(number).is_ok();
    let has_room = if is_signed(left) && is_signed(right) {
        is_signed(result)
    } else {
        fits(result)
    };
    has_room.then_some(result)
}

/// `None` for numbers beyond the range of decimals.
fn as_decimals(operator: &str, left: Number, right: Number) -> Option<Number> {
    let left = left.to_amount()?;
    let right = right.to_amount()?;
    let result = match operator {
        op::ADD => left.checked_add(right),
        op::SUBSTRACT => left.checked_sub(right),
        op::MULTIPLY => left.checked_mul(right),
        op::DIVIDE => left.checked_div(right),
        _ => left.checked_rem(right),
    };
    result.map(Number::amount)
}

fn as_doubles(operator: &str, left: Number, right: Number) -> Option<Number> {
    let left = left.to_double();
    let right = right.to_double();
    let result = match operator {
        op::ADD => left + right,
        op::SUBSTRACT => left - right,
        op::MULTIPLY => left * right,
        op::DIVIDE => left / right,
        _ => left % right,
    };
    // Comparing with NaN is always false, which would let a call past a `deny` rule.
    (!result.is_nan()).then(|| Number::double(result))
}
