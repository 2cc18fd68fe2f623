// The client that was looked up: its limits, blocks, grants and usage, and the controls that act on it.

import { act, advisedGrantButton, clearButton, endGrantButton, giveGrant, reset, unblockButton } from './actions.js';
import { get } from './api.js';
import { bad, button, byId, element, inWords, keyed, moment, say, show, span, table, whole } from './dom.js';

/** The kinds that the API can look up or block, by the kind of a row in `top`. */
const LOOKUP_KINDS = { ip: 'ip', network: 'ip', api_key: 'api_key', tenant: 'tenant', user: 'user' };

/** The client that was looked up, as `{ kind, name }`. */
let wanted = null;
/** Counts the loads, so that a response which a later one has overtaken is dropped. */
let loads = 0;

function state(usage) {
  if (usage.locked_until) return bad(`locked until ${moment(usage.locked_until)}`);
  if (usage.retry_after_ms === null) return 'open';
  return bad(`${usage.shadow ? 'would refuse' : 'refusing'} for ${span(usage.retry_after_ms)}${usage.fair_share ? ': over its fair share' : ''}`);
}

/** A network has no counts of its own, but it can be blocked. */
async function ask({ kind, name }) {
  try {
    return await get(`why?${new URLSearchParams({ [kind]: name })}`);
  } catch (error) {
    if (kind !== 'ip' || !error.message.includes('network')) throw error;
    const { blocks } = await get(`blocks?${new URLSearchParams({ covering: name })}`);
    return { isNetwork: true, limits: [], block: blocks[0] };
  }
}

/** The control that would let the client in again. Where Weir advises a grant, a reset would be wrong or useless. */
function remedy(usage) {
  if (usage.grant) return advisedGrantButton(usage);
  return usage.lift ? clearButton(usage) : '';
}

function grant(order, title) {
  const amount = byId('grant-amount').value.trim();
  if (!amount) return say('notice', 'Write what the grant allows, as 500/min or unlimited.');
  const terms = { limit: byId('grant-limit').value, for: byId('grant-span').value, reason: byId('grant-reason').value || null };
  return giveGrant({ ...order, ...terms }, amount, title);
}

function block(order, title) {
  const terms = { for: byId('span').value, reason: byId('reason').value || null };
  return act('block', { ...order, ...terms }, `the block of ${title}`,
    ({ who, until, warning }) => `Blocked ${who} until ${moment(until)}.${warning ? ` But ${warning}.` : ''}`);
}

/** The buttons are made with the response that they stand beside, so they cannot act on another client. */
async function showWhy() {
  const [client, load] = [wanted, ++loads];
  const why = await ask(client);
  const hasGrant = why.limits.some((usage) => usage.granted_until);
  const grants = hasGrant ? (await get('grants')).grants.filter(({ who }) => who === why.who) : [];
  if (client !== wanted || load < client.shown) return;
  client.shown = load;

  const order = { [client.kind]: client.name };
  const title = `${inWords(client.kind)} ${client.name}`;
  const facts = [element('strong', '', title)];
  if (why.block) facts.push(' ', bad(`is blocked until ${moment(why.block.until)}, as ${why.block.who}.`), ' ', unblockButton(why.block));
  if (why.last_refusal) facts.push(` · Last refused ${moment(why.last_refusal.at)} by ${why.last_refusal.limit}, counted as ${why.last_refusal.key}.`);
  for (const own of grants) facts.push(` · Has a grant in ${own.limit} until ${moment(own.until)}. `, endGrantButton(own));
  if (why.store_error) facts.push(' · ', bad('Redis is down, so these are the counts of this instance alone.'));
  show('shown', ...facts);

  const refusingFirst = why.limits.sort((a, b) => Boolean(b.retry_after_ms) - Boolean(a.retry_after_ms));
  const row = (usage) => [usage.limit + usage.id, usage.limit, usage.key, usage.numbers + (usage.granted_until ? ' (granted)' : ''), usage.used,
    usage.numbers === 'unlimited' ? '' : usage.left, state(usage), remedy(usage)];
  table('usage', ['Limit', 'Counted as', 'Allows', 'Used', 'Left', 'State', ''], refusingFirst.map(row),
    why.isNetwork ? 'A network has no counts of its own.' : 'No allowance was found.');

  const control = (id, text, className, action) => keyed(id, Object.assign(button(`${text} ${client.name}`, className, () => action(order, title)), { id }));
  show('buttons', control('block', 'Block', 'danger', block), ...(why.isNetwork ? [] : [control('reset', 'Reset', '', reset)]));
  show('grant-button', control('grant', 'Grant to', '', grant));
  byId('granting').hidden = why.isNetwork || byId('grant-limit').length === 0;
  if (!client.isOpen && refusingFirst.length > 0) byId('grant-limit').value = refusingFirst[0].limit;
  client.isOpen = true;
  byId('why').hidden = false;
}

/** A config without `usage` has no totals, and then the line stays hidden. */
async function showUse(client) {
  if (!['api_key', 'tenant', 'user'].includes(client.kind)) return;
  const rows = await get(`usage?${new URLSearchParams({ [client.kind]: client.name })}`).catch(() => null);
  if (!rows || client !== wanted) return;
  const total = (name) => `${name} ${whole(rows.reduce((sum, row) => sum + row[name], 0))}`;
  say('used', `Usage this month, at the time of the lookup: ${['requests', 'refused', 'tokens', 'cost'].map(total).join(' · ')}`);
}

export async function lookUp(kind, name) {
  const client = { kind, name: name.trim(), shown: 0 };
  wanted = client;
  [byId('kind').value, byId('client').value] = [kind, name];
  say('notice', '');
  say('used', '');
  try {
    await showWhy();
    await showUse(client);
  } catch (error) {
    if (client !== wanted) return;
    closeLookup();
    say('notice', error.status ? `Weir says: ${error.message}.` : `The lookup has failed, since ${error.message}.`);
  }
}

export function closeLookup() {
  [wanted, byId('why').hidden] = [null, true];
}

/** A failure is left to the lights at the top, so that it does not replace the result of an action. */
export async function refreshLookup() {
  if (wanted) await showWhy().catch(() => {});
}

export function showGrantableLimits({ limits }) {
  show('grant-limit', ...limits.map(({ name }) => keyed(name, element('option', '', name))));
}

/** The name, as a button that looks it up if the API can. */
export function clientLink(kind, name) {
  const open = () => {
    lookUp(LOOKUP_KINDS[kind], name);
    byId('search').scrollIntoView();
  };
  return LOOKUP_KINDS[kind] ? button(name, 'link', open) : name;
}
