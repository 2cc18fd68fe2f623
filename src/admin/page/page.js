// Everything from the API reaches the page as a text node, never as markup.
'use strict';

const POINTS = 60;
const byId = (id) => document.getElementById(id);
const whole = (number) => Math.round(number).toLocaleString();
const moment = (time) => new Date(time).toLocaleString([], { month: 'short', day: 'numeric', hour: '2-digit', minute: '2-digit', hour12: false, timeZoneName: 'short' });

/** For each limit: its totals at the last poll, and the rates since. */
const series = new Map();
/** The client that the search shows, as `{ ip: '…' }` or the like. */
let shown = null;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function link(text, action) {
  const button = element('button', 'link', text);
  button.addEventListener('click', action);
  return button;
}

/** Leaves the page alone if its text would not change, so that a selection or a click is not lost. */
function show(id, ...nodes) {
  const target = byId(id);
  if (target.textContent !== nodes.map((node) => node.textContent).join('')) target.replaceChildren(...nodes);
}

function table(id, headings, rows, whenEmpty) {
  if (rows.length === 0) return show(id, element('p', 'muted', whenEmpty));
  const align = (column) => (typeof rows[0][column] === 'number' ? 'number' : '');
  const cell = (tag) => (value, column) => element(tag, align(column), typeof value === 'number' ? whole(value) : value);
  const line = (tag) => (cells) => element('tr', '', ...cells.map(cell(tag)));
  show(id, element('table', '', line('th')(headings), ...rows.map(line('td'))));
}

async function api(command, body) {
  const token = sessionStorage.getItem('weir-token');
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const answer = await fetch(`v1/${command}`, body ? { method: 'POST', headers, body: JSON.stringify(body) } : { headers });
  const content = await answer.json();
  if (!answer.ok) throw Object.assign(new Error(content.detail), { status: answer.status });
  return content;
}

function chart(points) {
  const svgElement = (tag, attributes) => {
    const node = document.createElementNS('http://www.w3.org/2000/svg', tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return node;
  };
  const scale = 100 / Math.max(1, ...points.map((point) => point.allowed + point.refused));
  const bars = (kind, base) => svgElement('path', {
    class: kind,
    d: points.map((point, index) => `M${POINTS - points.length + index} ${100 - base(point) * scale}h.8v${-point[kind] * scale}h-.8z`).join(''),
  });
  const svg = svgElement('svg', { viewBox: `0 0 ${POINTS} 100`, preserveAspectRatio: 'none', 'aria-hidden': 'true' });
  svg.append(bars('allowed', () => 0), bars('refused', (point) => point.allowed));
  return svg;
}

function limitCard(limit) {
  const now = performance.now();
  const last = series.get(limit.name);
  const rate = (kind) => Math.max(0, limit[kind] - last[kind]) * 1000 / (now - last.at);
  const points = last ? [...last.points, { allowed: rate('allowed'), refused: rate('refused') }].slice(-POINTS) : [];
  series.set(limit.name, { ...limit, at: now, points });
  const peak = Math.max(0, ...points.map((point) => point.allowed + point.refused));
  const refused = `${whole(limit.refused)} ${limit.shadow ? 'would be refused' : 'refused'}`;
  return element('article', 'card',
    element('h3', '', limit.name),
    element('p', 'muted', element('span', '', `${limit.numbers} · ${limit.key}${limit.shadow ? ' · shadow' : ''}`), element('span', '', `peak ${whole(peak)}/s`)),
    chart(points),
    element('p', '', element('span', '', `${whole(limit.allowed)} allowed`), element('span', limit.refused ? 'bad' : 'muted', refused)));
}

function showStatus({ version, config, store, upstreams, limits, logins, certificates, problems, caps_reached: caps }) {
  const failed = config.last_reload && !config.last_reload.ok;
  const servers = upstreams.flatMap(({ name, servers }) => servers.map((server) => ({ name, ...server })));
  const healthy = servers.filter((server) => server.healthy).length;
  const pill = (bad, text) => element('li', bad ? 'bad' : '', text);
  byId('version').textContent = version;
  show('health',
    pill(failed, failed ? 'Reload failed' : `Config ${config.version}`),
    pill(store.error, store.kind === 'memory' ? 'Counts in memory' : `Redis ${store.error ? 'is down' : 'connected'}`),
    pill(healthy < servers.length, `${healthy} of ${servers.length} servers up`),
    ...Object.entries(caps).map(([cap, count]) => pill(true, `Cap on ${cap.replaceAll('_', ' ')} reached: ${whole(count)}`)));
  warn([
    failed && `The last reload failed, so config ${config.version} keeps serving.\n\n${config.last_reload.diagnostics}`,
    config.needs_restart.length > 0 && `These changes need a restart: ${config.needs_restart.join(', ')}`,
    store.error && `Redis at ${store.address}: ${store.error}`,
    ...certificates.map(({ hosts, error }) => error && `The certificate for ${hosts.join(', ')}: ${error}`),
    ...problems,
  ].filter(Boolean).join('\n\n'));
  // A login has seven budgets, so they are shown only once they have refused.
  const isQuietBudget = (limit) => limit.refused === 0 && logins.some((login) => limit.name.startsWith(`${login.route}.per_`));
  byId('limits').replaceChildren(...limits.filter((limit) => !isQuietBudget(limit)).map(limitCard));
  const health = (server) => element('span', server.healthy ? '' : 'bad', server.healthy ? 'up' : 'down');
  table('upstreams', ['Upstream', 'Server', 'State'], servers.map((server) => [server.name, server.server, health(server)]), 'None.');
  table('logins', ['Route', 'Successes', 'Failures'], logins.map((login) => [login.route, login.successes, login.failures]), 'No route has a login.');
}

function showTop(top) {
  const row = ({ kind, client, requests, refused }) => [link(client, () => search(kind, client)), kind.replace('_', ' '), requests, refused];
  const headings = ['Client', 'Kind', 'Requests', 'Refused'];
  table('busiest', headings, top.busiest.map(row), 'No traffic.');
  table('refused', headings, top.most_refused.map(row), 'Nobody is being refused.');
  for (const label of document.querySelectorAll('.window')) label.textContent = `last ${whole(top.seconds)} s`;
}

function showBlocks({ blocks, lockouts }) {
  const lift = ({ who }) => {
    const kind = who.split(' ', 1)[0];
    // An account is listed by its digest, and can be unblocked only by its name.
    return kind === 'account' ? '' : link('Unblock', () => act('unblock', { [kind]: who.slice(kind.length + 1) }, `Unblocked ${who}.`));
  };
  table('blocks', ['Client', 'Until', 'Reason', ''], blocks.map((block) => [block.who, moment(block.until), block.reason ?? '', lift(block)]), 'Nobody is blocked.');
  table('lockouts', ['Key', 'Limit', 'Until'], lockouts.map((usage) => [usage.key, usage.limit, moment(usage.locked_until)]), 'Nobody is locked out.');
}

async function showWhy() {
  if (!shown) return;
  const why = await api(`why?${new URLSearchParams(shown)}`);
  const state = (usage) => {
    if (usage.locked_until) return element('span', 'bad', `locked until ${moment(usage.locked_until)}`);
    if (usage.retry_after_ms === null) return 'open';
    return element('span', 'bad', `${usage.shadow ? 'would refuse' : 'refusing'} for ${whole(Math.ceil(usage.retry_after_ms / 1000))} s${usage.fair_share ? ': over its fair share' : ''}`);
  };
  const refusingFirst = why.limits.sort((a, b) => (b.retry_after_ms ?? 0) - (a.retry_after_ms ?? 0));
  const rows = refusingFirst.map((usage) => [usage.limit, usage.key, usage.numbers, usage.used, usage.left, state(usage)]);
  table('usage', ['Limit', 'Counted as', 'Allows', 'Used', 'Left', 'State'], rows, 'No allowance was found.');
  byId('block').textContent = why.block ? `Blocked until ${moment(why.block.until)}` : 'Block';
  byId('why').hidden = false;
}

function say(id, text) {
  byId(id).textContent = text;
  byId(id).hidden = !text;
}

const warn = (text) => say('alert', text);

async function search(kind, client) {
  [byId('kind').value, byId('client').value, shown] = [kind, client, { [kind]: client }];
  say('notice', '');
  byId('client').focus();
  try {
    await showWhy();
  } catch (error) {
    [shown, byId('why').hidden] = [null, true];
    say('notice', error.message);
  }
}

async function act(command, body, done) {
  say('notice', await api(command, body).then(() => done, (error) => error.message));
  await refresh();
}

async function refresh() {
  try {
    const [top, blocks] = await Promise.all([api('top'), api('blocks'), showWhy()]);
    showTop(top);
    showBlocks(blocks);
  } catch (error) {
    say('notice', error.message);
  }
}

async function poll() {
  try {
    showStatus(await api('status'));
    [byId('sign-in').hidden, document.querySelector('main').hidden] = [true, false];
    await refresh();
  } catch (error) {
    const needsToken = error.status === 401;
    byId('sign-in').hidden = !needsToken;
    warn(needsToken ? sessionStorage.getItem('weir-token') && 'That token is wrong.' : `Cannot reach Weir: ${error.message}`);
  }
  setTimeout(poll, 1000);
}

byId('sign-in').addEventListener('submit', (event) => {
  event.preventDefault();
  sessionStorage.setItem('weir-token', byId('token').value.trim());
});
byId('search').addEventListener('submit', (event) => {
  event.preventDefault();
  search(byId('kind').value, byId('client').value);
});
byId('reset').addEventListener('click', () => act('reset', shown, 'Counts and lockouts are cleared.'));
byId('block').addEventListener('click', () => act('block', { ...shown, for: byId('span').value, reason: byId('reason').value || null }, 'Blocked.'));
poll();
