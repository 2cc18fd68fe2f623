// The heaviest clients, the blocks and the lockouts.

import { clearButton, unblockButton } from './actions.js';
import { get, refresher } from './api.js';
import { byId, element, inWords, moment, show, table, whole } from './dom.js';
import { clientLink } from './lookup.js';

/** The API lists at most this many lockouts. */
const MAX_LOCKOUTS = 200;

const showFailure = (...ids) => (message) => ids.forEach((id) => show(id, element('p', 'muted', message)));

const refreshTop = refresher({
  every: (query) => (query.includes('since') ? 10_000 : 0),
  choose: () => [byId('by').value && `by=${byId('by').value}`, byId('top-span').value].filter(Boolean).join('&'),
  load: (query) => get(`top?${query}`),
  render(top) {
    const row = ({ kind, client, requests, refused, over_share: overShare }) =>
      [`${kind} ${client}`, clientLink(kind, client), inWords(kind), requests, refused, overShare];
    const headings = ['Client', 'Kind', 'Requests', 'Refused', 'Over share'];
    const when = top.since ? `from ${moment(top.since)} to ${moment(top.until)}` : `in the last ${whole(top.seconds)} s`;
    table('busiest', headings, top.busiest.map(row), `No such client was seen ${when}.${top.since ? '' : ' Choose a longer time to see earlier traffic.'}`);
    table('refused', headings, top.most_refused.map(row), `No such client was refused ${when}.`);
    show('window', when);
  },
  fail: showFailure('busiest', 'refused'),
});

const refreshBlocks = refresher({
  every: 0,
  load: () => get('blocks'),
  render({ blocks, lockouts }) {
    table('blocks', ['Client', 'Until', 'Reason', ''],
      blocks.map((block) => [block.who, block.who, moment(block.until), block.reason ?? '', unblockButton(block)]), 'Nobody is blocked.');
    table('lockouts', ['Key', 'Limit', 'Until', ''],
      lockouts.map((usage) => [usage.limit + usage.id, usage.key, usage.limit, moment(usage.locked_until), clearButton(usage)]), 'Nobody is locked out.');
    show('lockouts-note', lockouts.length >= MAX_LOCKOUTS ? `Only the ${MAX_LOCKOUTS} longest are shown.` : '');
  },
  fail: showFailure('blocks', 'lockouts'),
});

export const refreshClients = (isForced) => Promise.all([refreshTop(isForced), refreshBlocks(isForced)]);

/** Opens this view on the time of a flood. */
export function showFloodClients({ began, ended }) {
  const option = byId('top-flood');
  option.value = new URLSearchParams({ since: began, ...(ended && { until: ended }) });
  [option.hidden, option.selected] = [false, true];
  location.hash = 'clients';
}
