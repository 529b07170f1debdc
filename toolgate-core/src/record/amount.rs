//! Amounts as decimals, so that 0.1 and 0.2 make 0.3 and a large integer keeps every digit.

use std::str::FromStr as _;

use rust_decimal::Decimal;

/// Room for the smallest float written out. The parser recurses once for each digit, leading zeros included.
const MAX_BYTES: usize = 400;

/// The amount that a text spells, if it has one reading: `500`, ` -1.25` or `1e3`, but not `1,000` or `$5`.
pub fn parse_amount(text: &str) -> Option<Decimal> {
    let text = text.trim();
    if text.len() > MAX_BYTES {
        return None;
    }
    // The library would also skip underscores, which other parsers stop at.
    if !text
        .bytes()
        .all(|byte| matches!(byte, b'0'..=b'9' | b'.' | b'+' | b'-' | b'e' | b'E'))
    {
        return None;
    }
    if text.contains(['e', 'E']) {
        Decimal::from_scientific(text).ok()
    } else {
        Decimal::from_str(text).ok()
    }
}

/// The decimal that a float was written as, which is its shortest spelling. `None` beyond 28 digits.
pub fn amount_of_float(float: f64) -> Option<Decimal> {
    parse_amount(&float.to_string())
}

/// The float that is nearest to an amount.
pub fn float_of_amount(amount: Decimal) -> f64 {
    amount
        .to_string()
        .parse()
        .expect("a decimal prints as a number")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_long_row_of_digits_is_no_amount_and_overflows_no_stack() {
        assert_eq!(parse_amount(&"0".repeat(1_000_000)), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_amount_reads_as_a_float_parser_reads_it_or_not_at_all(text in "[ +-]{0,2}[0-9_,.]{0,6}([eE][+-]?[0-9]{0,3})?") {
            if let Some(amount) = parse_amount(&text) {
                prop_assert_eq!(Ok(float_of_amount(amount)), text.trim().parse::<f64>());
            }
        }

        #[test]
        fn cents_come_back_as_they_were_written(cents in -99_999_999_999_999i64..99_999_999_999_999) {
            let amount = Decimal::new(cents, 2);
            prop_assert_eq!(amount_of_float(float_of_amount(amount)), Some(amount));
        }
    }
}
