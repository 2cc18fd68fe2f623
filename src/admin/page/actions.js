// What an operator can do to a client. Each action reports what Weir has said, and never assumes a result.

import { post } from './api.js';
import { button, byId, moment, say } from './dom.js';

/** In milliseconds: after an action the lists shift, so for this long a second press is taken for a slip. */
const SETTLING = 500;
/** In milliseconds: after this long, the page says that it is still waiting. */
const SLOW_RESPONSE = 1500;

let lastAction = { command: null, settledAt: 0 };
let refresh = async () => {};

/** Sets the function that brings the page up to date after an action. */
export const afterEachAction = (callback) => { refresh = callback; };

/** `who` is as lists have it: a kind, a space and a name. */
function orderFor(who) {
  const kind = who.split(' ', 1)[0];
  return { [kind]: who.slice(kind.length + 1) };
}

/** `what` names the action, and `describe` puts Weir's response in words. */
export async function act(command, order, what, describe) {
  if (command === lastAction.command && performance.now() < lastAction.settledAt) return;
  lastAction = { command, settledAt: performance.now() + SETTLING };
  const pressed = document.activeElement;
  const waiting = setTimeout(() => say('notice', `Waiting for Weir to confirm ${what}. It may still take effect.`), SLOW_RESPONSE);
  try {
    say('notice', describe(await post(command, order)));
  } catch (error) {
    say('notice', error.status ? `Weir says: ${error.message}.` : `Weir has not confirmed ${what}, since ${error.message}. It may be in force all the same, so check the lists.`);
  }
  clearTimeout(waiting);
  await refresh();
  if (!pressed.isConnected && document.activeElement === document.body) byId('notice').focus({ preventScroll: true });
}

export function reset(order, title) {
  return act('reset', order, `the reset of ${title}`, ({ limits, still_refusing: refusing }) => {
    const done = limits.length > 0 ? `Cleared ${title} in ${limits.join(', ')}.` : `Nothing was cleared for ${title}.`;
    return refusing.length > 0 ? `${done} These still refuse: ${refusing.map((usage) => usage.limit).join(', ')}.` : done;
  });
}

/** `amount` is a rate, a number of requests at once, or `unlimited`. */
export function giveGrant(order, amount, title) {
  const numbers = /^\d+$/.test(amount) ? { concurrency: Number(amount) } : { rate: amount };
  return act('grant', { ...order, ...(/^unlimited$/i.test(amount) ? { unlimited: true } : numbers) }, `the grant for ${title}`,
    (given) => `Granted ${given.who} ${given.numbers} in ${given.limit}, until ${moment(given.until)}.`);
}

export function advisedGrantButton({ limit, grant: { who, rate, for: span } }) {
  const give = () => giveGrant({ ...orderFor(who), limit, for: span }, rate, who);
  return button(`Grant ${rate} for ${span}`, 'link', give, `Grant ${who} ${rate} in ${limit} for ${span}`);
}

export function unblockButton({ who }) {
  const describe = ({ warning }) => (warning ? `Lifted the block of ${who}, but ${warning}.` : `Unblocked ${who}.`);
  return button('Unblock', 'link', () => act('unblock', orderFor(who), `the end of the block of ${who}`, describe), `Unblock ${who}`);
}

export function clearButton({ limit, key, id, fair_share: isShare }) {
  const title = isShare ? "this client's share" : key;
  return button('Clear', 'link', () => reset({ limit, key: [id] }, title), `Clear ${title} in ${limit}`);
}

export function endGrantButton({ who, limit }) {
  const title = `the grant of ${who} in ${limit}`;
  return button('End', 'link', () => act('ungrant', { ...orderFor(who), limit }, `the end of ${title}`, () => `Ended ${title}.`), `End ${title}`);
}
