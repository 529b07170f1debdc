//! A scripted model and a weather service on loopback.

use toolgate::prelude::*;

use crate::stand_ins::model::{self, Turn};
use crate::stand_ins::{StandIn, settings};
use crate::{OpenMeteo, Options, Services};

const FORECAST: &str =
    r#"{"latitude": 51.5, "longitude": -0.12, "current": {"temperature_2m": 11.5}}"#;

pub(crate) async fn set_up(options: &Options) -> anyhow::Result<Services> {
    eprintln!("The model (scripted) and Open-Meteo are stand-ins on loopback.");
    let error = if options.lie { 10.0 } else { 0.0 };
    let model = model::scripted(move |_, results| match results {
        [] => Turn::Call(
            "get_temperature",
            json!({"latitude": 51.5074, "longitude": -0.1278}),
        ),
        [forecast, ..] => {
            let forecast: Value = serde_json::from_str(forecast).unwrap_or_default();
            let temperature = forecast["current"]["temperature_2m"]
                .as_f64()
                .map(|degrees| degrees + error);
            Turn::Say(json!({"temperature": temperature}).to_string())
        }
    })
    .await?;
    let weather = StandIn::site(FORECAST).await?.url;
    let builder = settings::offline_runner()
        .await?
        .client::<OpenMeteo>(|client| {
            client
                .base_url(&weather)
                .endpoints([format!("GET {weather}/v1/forecast")])
        });
    Ok((builder, model))
}
