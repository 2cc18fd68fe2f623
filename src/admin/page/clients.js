// The lists of clients, the one that was looked up, and what an operator can do to them.

import { api } from './api.js';
import { button, byId, element, keyed, moment, say, show, span, table, whole } from './dom.js';

/** The kinds that the API can look up or block, by the kind of a row in `top`. */
const LOOKUP_KINDS = { ip: 'ip', network: 'ip', api_key: 'api_key', tenant: 'tenant', user: 'user' };
const USAGE_ROWS = 20;
/** After an action, the lists shift. For this many milliseconds, a press is taken for a slip. */
const SETTLING = 500;

/** The client that was looked up, as `{ kind, name }`. */
let wanted = null;
let lastAction = { command: null, settledAt: 0 };

const bad = (text) => element('span', 'bad', text);
const inWords = (kind) => kind.replace('_', ' ');

/** `who` is as lists have it: a kind, a space and a name. */
function orderFor(who) {
  const kind = who.split(' ', 1)[0];
  return { [kind]: who.slice(kind.length + 1) };
}

async function act(command, order, done) {
  if (command === lastAction.command && performance.now() < lastAction.settledAt) return;
  lastAction = { command, settledAt: performance.now() + SETTLING };
  const pressed = document.activeElement;
  try {
    const answer = await api(command, order);
    const refusing = answer.still_refusing?.map((usage) => usage.limit).join(', ');
    say('notice', refusing ? `${done} These still refuse: ${refusing}.` : done);
  } catch (error) {
    say('notice', error.message);
  }
  await showClients();
  if (!pressed.isConnected && document.activeElement === document.body) byId('notice').focus({ preventScroll: true });
}

const unblock = ({ who }) => button('Unblock', 'link', () => act('unblock', orderFor(who), `Unblocked ${who}.`), `Unblock ${who}`);
const clear = ({ limit, key, id }) =>
  button('Clear', 'link', () => act('reset', { limit, key: [id] }, `Cleared ${key} in ${limit}.`), `Clear ${key} in ${limit}`);

function state(usage) {
  if (usage.locked_until) return bad(`locked until ${moment(usage.locked_until)}`);
  if (usage.retry_after_ms === null) return 'open';
  return bad(`${usage.shadow ? 'would refuse' : 'refusing'} for ${span(usage.retry_after_ms)}${usage.fair_share ? ': over its fair share' : ''}`);
}

/** A network has no counts of its own, but it can be blocked. */
async function ask({ kind, name }) {
  try {
    return await api(`why?${new URLSearchParams({ [kind]: name })}`);
  } catch (error) {
    if (kind !== 'ip' || !error.message.includes('network')) throw error;
    const { blocks } = await api('blocks');
    return { isNetwork: true, limits: [], block: blocks.find((block) => block.who === `ip ${name}`) };
  }
}

/** The buttons are made with the answer that they stand beside, so they cannot act on another client. */
async function showWhy() {
  const client = wanted;
  if (!client) return;
  const why = await ask(client);
  if (client !== wanted) return;

  const order = { [client.kind]: client.name };
  const title = `${inWords(client.kind)} ${client.name}`;
  const facts = [element('strong', '', title)];
  if (why.block) facts.push(' ', bad(`is blocked until ${moment(why.block.until)}, as ${why.block.who}.`), ' ', unblock(why.block));
  if (why.last_refusal) facts.push(` · Last refused ${moment(why.last_refusal.at)} by ${why.last_refusal.limit}, counted as ${why.last_refusal.key}.`);
  show('shown', ...facts);

  const refusingFirst = why.limits.sort((a, b) => Boolean(b.retry_after_ms) - Boolean(a.retry_after_ms));
  const row = (usage) => [usage.limit + usage.id, usage.limit, usage.key, usage.numbers, usage.used,
    usage.numbers === 'unlimited' ? '' : usage.left, state(usage), usage.lift ? clear(usage) : ''];
  table('usage', ['Limit', 'Counted as', 'Allows', 'Used', 'Left', 'State', ''], refusingFirst.map(row),
    why.isNetwork ? 'A network has no counts of its own.' : 'No allowance was found.');

  const terms = () => ({ for: byId('span').value, reason: byId('reason').value || null });
  const reset = button(`Reset ${client.name}`, '', () => act('reset', order, `Counts and lockouts of ${title} are cleared.`));
  const block = button(`Block ${client.name}`, 'danger', () => act('block', { ...order, ...terms() }, `Blocked ${title}.`));
  [reset.id, block.id] = ['reset', 'block'];
  show('buttons', ...[keyed('block', block), keyed('reset', reset)].slice(0, why.isNetwork ? 1 : 2));
  byId('why').hidden = false;
}

export async function lookUp(kind, name) {
  wanted = { kind, name: name.trim() };
  [byId('kind').value, byId('client').value] = [kind, name];
  say('notice', '');
  try {
    await showWhy();
  } catch (error) {
    [wanted, byId('why').hidden] = [null, true];
    say('notice', error.message);
  }
}

function clientLink(kind, name) {
  const open = () => {
    lookUp(LOOKUP_KINDS[kind], name);
    byId('search').scrollIntoView();
  };
  return LOOKUP_KINDS[kind] ? button(name, 'link', open) : name;
}

async function showTop() {
  const by = byId('by').value;
  const top = await api(by ? `top?by=${by}` : 'top');
  const row = ({ kind, client, requests, refused, over_share: overShare }) =>
    [`${kind} ${client}`, clientLink(kind, client), inWords(kind), requests, refused, overShare];
  const headings = ['Client', 'Kind', 'Requests', 'Refused', 'Over share'];
  table('busiest', headings, top.busiest.map(row), 'No traffic.');
  table('refused', headings, top.most_refused.map(row), 'Nobody is being refused.');
  show('window', `in the last ${whole(top.seconds)} s`);
}

async function showBlocks() {
  const { blocks, lockouts } = await api('blocks');
  table('blocks', ['Client', 'Until', 'Reason', ''],
    blocks.map((block) => [block.who, block.who, moment(block.until), block.reason ?? '', unblock(block)]), 'Nobody is blocked.');
  table('lockouts', ['Key', 'Limit', 'Until', ''],
    lockouts.map((usage) => [usage.limit + usage.id, usage.key, usage.limit, moment(usage.locked_until), clear(usage)]), 'Nobody is locked out.');
}

async function showGrants() {
  const { grants } = await api('grants');
  const end = ({ who, limit }) =>
    button('End', 'link', () => act('ungrant', { ...orderFor(who), limit }, `Ended the grant of ${who}.`), `End the grant of ${who} in ${limit}`);
  table('grants', ['Client', 'Limit', 'Allows', 'Until', 'Reason', ''],
    grants.map((grant) => [`${grant.who} ${grant.limit}`, grant.who, grant.limit, grant.numbers, moment(grant.until), grant.reason ?? '', end(grant)]),
    'Nobody has a grant.');
}

export async function showUsage() {
  const headings = ['Tenant', 'Requests', 'Refused', 'Tokens', 'Cost'];
  try {
    const heaviest = (await api('usage')).sort((a, b) => b.requests - a.requests).slice(0, USAGE_ROWS);
    const row = ({ tenant, requests, refused, tokens, cost }) => [tenant, clientLink('tenant', tenant), requests, refused, tokens, cost];
    table('use', headings, heaviest.map(row), 'Nothing has been used.');
  } catch (error) {
    table('use', headings, [], error.message);
  }
}

export async function showClients() {
  try {
    await Promise.all([showTop(), showBlocks(), showGrants(), showWhy()]);
  } catch (error) {
    say('notice', error.message);
  }
}
