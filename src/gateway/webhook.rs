//! Sends events to the operator's webhook, one at a time, signed as the Standard Webhooks specification says.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use http::HeaderName;
use sha2::Sha256;

use super::Gateway;
use crate::clock;
use crate::history::{Event, Webhook};
use crate::upstream::{HttpCall, Service};

/// The timeout for each of resolving, connecting and the exchange.
const TIMEOUT: Duration = Duration::from_secs(15);
/// The pause after a failure doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// After this many error responses in a row, the cause may be the event, which then lets the others go first.
const ERRORS_BEFORE_STEPPING_ASIDE: u32 = 6;

/// Why an attempt has failed. `status` is `None` if no response came.
struct Failure {
    cause: String,
    status: Option<u16>,
}

pub(super) async fn run(gateway: Arc<Gateway>) {
    let history = &gateway.process.telemetry.history;
    let configured = || gateway.snapshot().settings.webhook.clone();
    let mut client: Option<(Webhook, Service)> = None;
    let mut failures = 0;
    loop {
        let (Some(event), Some(webhook)) = (history.next_to_send(), configured()) else {
            history.outbox_filled.notified().await;
            continue;
        };
        if client.take_if(|(last, _)| *last != webhook).is_some() {
            failures = 0;
        }
        let (_, service) =
            client.get_or_insert_with(|| (webhook.clone(), Service::new(webhook.url.clone())));
        let Err(Failure { cause, status }) = send(service, &webhook, &event).await else {
            history.delivered(&event.id);
            failures = 0;
            continue;
        };
        failures += 1;
        let is_rejected = matches!(status, Some(400 | 413 | 422));
        let steps_aside =
            is_rejected || (status.is_some() && failures >= ERRORS_BEFORE_STEPPING_ASIDE);
        history.delivery_failed(&event.id, cause, steps_aside);

        // A reload that mends the URL or the secret ends the pause.
        let pause = MAX_PAUSE.min(FIRST_PAUSE * (1 << (failures - 1).min(8)));
        let due = clock::now() + pause;
        while clock::now() < due && configured().as_ref() == Some(&webhook) {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}

async fn send(service: &Service, webhook: &Webhook, event: &Event) -> Result<(), Failure> {
    let body = serde_json::to_string(event).unwrap_or_default();
    let timestamp = clock::wall_now().as_secs().to_string();
    let signature =
        (webhook.key.as_deref()).and_then(|key| sign(key, &event.id, &timestamp, &body));
    let fields = [
        ("webhook-id", Some(event.id.clone())),
        ("webhook-timestamp", Some(timestamp)),
        ("webhook-signature", signature),
    ];
    let mut call = HttpCall::post_json(body, TIMEOUT);
    call.max_response = 1 << 20;
    call.headers.extend(
        fields.into_iter().filter_map(|(name, value)| {
            Some((HeaderName::from_static(name), value?.parse().ok()?))
        }),
    );
    match service.call(&call).await.map(|response| response.status) {
        Ok(200..300) => Ok(()),
        Ok(status) => Err(Failure {
            cause: format!("it responded with {status}"),
            status: Some(status),
        }),
        Err(cause) => Err(Failure {
            cause,
            status: None,
        }),
    }
}

fn sign(key: &[u8], id: &str, timestamp: &str, body: &str) -> Option<String> {
    let mut mac = Hmac::<Sha256>::new_from_slice(key).ok()?;
    mac.update(format!("{id}.{timestamp}.{body}").as_bytes());
    Some(format!(
        "v1,{}",
        STANDARD.encode(mac.finalize().into_bytes())
    ))
}
