// What is well and what is not: the row of lights, the alert, upstreams, their capacity, certificates and logins.

import { byId, element, moment, say, show, span, table, whole } from './dom.js';

const light = (isBad, text) => element('li', isBad ? 'bad' : '', text);
const state = (isBad, text) => element('span', isBad ? 'bad' : '', text);

function serverState({ healthy, weight }) {
  if (!healthy) return state(true, 'down');
  return state(false, weight === 0 ? 'draining' : 'up');
}

function describeCapacity({ name, capacity: { auto, limit, in_flight: inFlight, waiting, reason } }) {
  const numbers = `: limit ${whole(limit)}${auto ? ' (auto)' : ''}, ${whole(inFlight)} in flight, ${whole(waiting)} waiting. `;
  return element('p', '', element('strong', '', name), numbers, element('span', 'muted', reason));
}

function certificateState({ state: condition, expires }) {
  if (condition === 'expiring') return `expires in ${span(Math.max(0, new Date(expires) - Date.now()))}`;
  return condition === 'pending' ? 'not obtained yet' : condition;
}

function certificateAlert(certificate) {
  const name = `The certificate for ${certificate.hosts.join(', ')}`;
  if (certificate.error) return `${name}: ${certificate.error}`;
  return certificate.state === 'expiring' && `${name} ${certificateState(certificate)}.`;
}

export function showHealth({ version, config, store, upstreams, logins, certificates, crawlers, problems, flood, caps_reached: caps }) {
  const failed = config.last_reload && !config.last_reload.ok;
  const servers = upstreams.flatMap(({ name, servers }) => servers.map((server) => ({ name, ...server })));
  const healthy = servers.filter((server) => server.healthy).length;
  const limited = upstreams.filter(({ capacity }) => capacity);
  const unwell = certificates.filter((certificate) => certificate.state !== 'valid');

  const lights = [
    light(failed, failed ? 'Reload failed' : `Config ${config.version}`),
    light(store.error, store.kind === 'memory' ? 'Counts in memory' : `Redis ${store.error ? 'is down' : 'connected'}`),
    light(healthy < servers.length, `${healthy} of ${servers.length} servers up`),
  ];
  if (flood) lights.push(light(true, 'Flood'));
  for (const { name, capacity } of limited.filter(({ capacity }) => capacity.short)) {
    lights.push(light(true, `${name} is at its limit of ${whole(capacity.limit)}`));
  }
  if (certificates.length > 0) {
    lights.push(light(unwell.length > 0, `${certificates.length - unwell.length} of ${certificates.length} certificates in order`));
  }
  for (const [cap, count] of Object.entries(caps)) {
    lights.push(light(true, `Cap on ${cap.replaceAll('_', ' ')} reached: ${whole(count)}`));
  }
  if (problems.length > 0) lights.push(light(true, problems.length === 1 ? '1 problem' : `${problems.length} problems`));
  show('version', version);
  show('health', ...lights);
  document.body.classList.remove('stale');

  say('alert', [
    failed && `The last reload failed, so config ${config.version} keeps serving.\n\n${config.last_reload.diagnostics}`,
    config.needs_restart.length > 0 && `These changes need a restart: ${config.needs_restart.join(', ')}`,
    store.error && `Redis at ${store.address}: ${store.error}`,
    ...certificates.map(certificateAlert),
    ...crawlers.map(({ name, source, error }) => error && `The list of the crawler ${name} at ${source}: ${error}`),
    ...problems,
  ].filter(Boolean).join('\n\n'));

  table('upstreams', ['Upstream', 'Server', 'State', 'In flight'],
    servers.map((server) => [`${server.name} ${server.server}`, server.name, server.server, serverState(server), server.in_flight]), 'None.');
  show('capacity', ...(limited.length > 0 ? limited.map(describeCapacity) : [element('p', 'muted', 'No upstream has max_in_flight.')]));
  table('logins', ['Route', 'Successes', 'Failures'],
    logins.map(({ route, successes, failures }) => [route, route, successes, failures]), 'No route has a login.');
  const certificateRow = (one) => [`${one.hosts} ${one.expires}`, one.hosts.join(', '), one.source,
    state(one.state !== 'valid', certificateState(one)), one.expires ? moment(one.expires) : ''];
  table('certificates', ['Hosts', 'From', 'State', 'Expiry'], certificates.map(certificateRow), 'None.');
}

/** What is on the page is then out of date, and looks it. */
export function showSilence(cause) {
  show('health', light(true, 'The gateway does not answer'));
  say('alert', `Cannot reach Weir: ${cause}`);
  document.body.classList.toggle('stale', !byId('main').hidden);
}
