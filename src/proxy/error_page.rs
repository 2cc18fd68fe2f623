//! The HTML page that a browser gets for one of Weir's own errors.

use std::time::Duration;

use super::context::Decided;
use crate::clock;
use crate::limit::Time;
use crate::policy::TemplateVars;
use crate::server::Problem;
use crate::text::escape_html;

/// From this many seconds on, a wait is given as the date and time of its end.
const LONG_WAIT_SECONDS: u64 = 7_200;

/// The route's page for the status, or else the file's, or else Weir's own. `wait` is the exact time for
/// which the response's `Retry-After` stands.
pub fn render(request: &Decided<'_>, problem: &Problem<'_>, wait: Option<Duration>) -> Vec<u8> {
    let routes = &request.context.policy().routes;
    let of_route = (request.info.route.iter()).flat_map(|found| &routes[found.route].options.pages);
    let mut pages = of_route.chain(&request.context.settings.pages);
    let Some((_, page)) = pages.find(|(statuses, _)| statuses.contains(&problem.status)) else {
        return own_page(request, problem, wait).into_bytes();
    };
    let vars = TemplateVars {
        status: Some(problem.status),
        retry_after: problem.own.retry_after,
        ..request.vars()
    };
    vars.fill(page)
}

fn own_page(request: &Decided<'_>, problem: &Problem<'_>, wait: Option<Duration>) -> String {
    let limit = request.info.verdicts.decisive();
    let message = match (problem.status, limit) {
        (429, _) if problem.fair_share => "This site is very busy at the moment.",
        (429, _) if wait.is_none() => "This request is larger than the site's limit allows.",
        (429, Some(verdict)) => &verdict.wording.for_visitor,
        (status, _) => message_for(status),
    };
    // A limit's detail names parts of the config. Any other helps the operator to whom the page is shown.
    let detail = match problem.status {
        429 => String::new(),
        _ => format!("Details: {}.<br>", escape_html(problem.detail)),
    };
    let advice = match (problem.own.retry_after, wait) {
        (Some(1), _) => "Please try again in a second.".to_owned(),
        (Some(seconds @ ..120), _) => format!("Please try again in {seconds} seconds."),
        (Some(seconds @ ..LONG_WAIT_SECONDS), _) => {
            format!("Please try again in {} minutes.", seconds.div_ceil(60))
        }
        (_, Some(wait)) => come_back_at(clock::wall_now() + wait).unwrap_or_default(),
        (_, None) => String::new(),
    };
    format!(
        include_str!("error_page.html"),
        title = Problem::reason(problem.status),
        message = escape_html(message),
        advice = advice,
        detail = detail,
        request_id = escape_html(problem.own.request_id),
    )
}

/// What a status means to someone who knows nothing of gateways and upstreams.
fn message_for(status: u16) -> &'static str {
    match status {
        401 => "You must sign in to see this page.",
        403 | 451 => "You do not have access to this page.",
        404 | 410 => "There is no page at this address.",
        408 => "Your request took too long to arrive.",
        413 => "What you sent is too large.",
        429 => "There have been too many requests.",
        504 => "The site took too long to respond.",
        500.. => "The site is not available at the moment.",
        _ => "The site cannot accept this request.",
    }
}

/// The advice to come back at `end`, which is rounded up to a minute. Returns `None` past the year 9999.
fn come_back_at(end: Time) -> Option<String> {
    // The clock was read a moment after the decision. That moment must not turn midnight into 00:01.
    let seconds = end.as_secs().next_multiple_of(60);
    let end = jiff::Timestamp::from_second(i64::try_from(seconds).ok()?).ok()?;
    let words = end.strftime("%-d %B %Y at %H:%M UTC");
    Some(format!(
        "Please try again on <time datetime=\"{end}\">{words}</time>."
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_a_long_wait_is_rounded_up_to_a_minute() {
        let advice = |moment: &str| {
            let moment: jiff::Timestamp = moment.parse().unwrap();
            come_back_at(Time::from_micros(moment.as_microsecond() as u64)).unwrap()
        };
        assert_eq!(
            advice("2027-02-01T00:00:00.002Z"),
            "Please try again on <time datetime=\"2027-02-01T00:00:00Z\">1 February 2027 at 00:00 UTC</time>."
        );
        assert!(advice("2027-12-31T23:59:01Z").contains("1 January 2028 at 00:00 UTC"));
        assert_eq!(come_back_at(Time::NEVER), None);
    }
}
