// Each customer's usage, and the grants.

import { endGrantButton } from './actions.js';
import { get, getWithHeaders, refresher } from './api.js';
import { button, byId, element, moment, say, show, table, whole } from './dom.js';
import { clientLink } from './lookup.js';

const FIRST_ROWS = 20;
const MORE_ROWS = 200;
const MONTHS = 13;
const HEADINGS = { tenant: 'Tenant', api_key: 'API key', user: 'User' };

/** The rows that were loaded, with the most requests first, and the kind of client that they are of. */
let report = null;
let rowsShown = FIRST_ROWS;

export function showUsage() {
  if (!report) return;
  const { rows, kind } = report;
  const filter = byId('use-filter').value.trim().toLowerCase();
  const found = rows.filter((row) => (row[kind] ?? '').toLowerCase().includes(filter));
  const line = ({ [kind]: name, requests, refused, tokens, cost }) => [name ?? '', name ? clientLink(kind, name) : '(none)', requests, refused, tokens, cost];
  table('use', [HEADINGS[kind], 'Requests', 'Refused', 'Tokens', 'Cost'], found.slice(0, rowsShown).map(line),
    filter ? 'Nobody with such a name has usage in this month.' : 'Nothing has been used in this month.');
  const showMore = () => {
    rowsShown += MORE_ROWS;
    showUsage();
  };
  show('use-count', ...(found.length > rowsShown ? [`These are ${whole(rowsShown)} of ${whole(found.length)}. `, button('Show more', 'link', showMore)] : []));
}

const refreshUsage = refresher({
  every: 15_000,
  choose: () => `by=${byId('use-by').value}&from=${byId('use-month').value}&to=${byId('use-month').value}`,
  load: (query) => getWithHeaders(`usage?${query}`),
  render({ content, headers }, query) {
    report = { rows: content.sort((a, b) => b.requests - a.requests), kind: new URLSearchParams(query).get('by') };
    const incomplete = headers.get('Weir-Usage-Incomplete');
    say('use-warning', incomplete && `These totals are too low: usage is missing from ${incomplete.replace('/', ' to ')}.`);
    showUsage();
  },
  fail(message) {
    report = null;
    show('use', element('p', 'muted', message));
    show('use-count');
  },
});

const refreshGrants = refresher({
  every: 0,
  load: () => get('grants'),
  render({ grants }) {
    const row = (grant) => [`${grant.who} ${grant.limit}`, grant.who, grant.limit, grant.numbers, moment(grant.until), grant.reason ?? '', endGrantButton(grant)];
    table('grants', ['Client', 'Limit', 'Allows', 'Until', 'Reason', ''], grants.map(row), 'Nobody has a grant.');
  },
  fail: (message) => show('grants', element('p', 'muted', message)),
});

/** Usage is read from the disk or from Redis, and no action changes it, so it is never forced. */
export function refreshCustomers(isForced) {
  refreshUsage();
  return refreshGrants(isForced);
}

/** Usage is kept by days in UTC, so these months are in UTC too. */
export function listMonths() {
  const today = new Date();
  show('use-month', ...Array.from({ length: MONTHS }, (_, ago) => {
    const month = new Date(Date.UTC(today.getUTCFullYear(), today.getUTCMonth() - ago));
    return new Option(month.toLocaleString([], { year: 'numeric', month: 'long', timeZone: 'UTC' }), month.toISOString().slice(0, 7));
  }));
}
