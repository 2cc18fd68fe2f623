// Calls to the admin API.

const TOKEN = 'weir-token';
/** Timeouts in milliseconds: for what Weir has in memory, and for what it reads from the disk or from Redis. */
export const QUICK = 3000;
const SLOW = 60_000;

export const hasToken = () => Boolean(sessionStorage.getItem(TOKEN));
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);

/** An error has a `status` only if Weir has responded. */
const failure = (message, status) => Object.assign(new Error(message), { status });

async function call(command, options) {
  const token = sessionStorage.getItem(TOKEN);
  // A browser cannot send such a token at all.
  if (token && /[^ -~]/.test(token)) throw failure('Wrong token.', 401);
  let response, content;
  try {
    response = await fetch(`v1/${command}`, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
    content = await response.json();
  } catch (error) {
    throw failure(error.name === 'TimeoutError' ? 'no response came in time' : 'the connection failed');
  }
  if (!response.ok) throw failure(content.detail, response.status);
  return { content, headers: response.headers };
}

export const getWithHeaders = (command, timeout = SLOW) => call(command, { signal: AbortSignal.timeout(timeout) });
export const get = async (command, timeout) => (await getWithHeaders(command, timeout)).content;

/** It has no timeout. A gateway that is slow still carries out the command, so giving up would only hide the result. */
export const post = async (command, body) => (await call(command, { method: 'POST', body: JSON.stringify(body) })).content;

/**
 * Makes a function that keeps one part of the page current. `choose` gives what the part should show, as text, and
 * `load` gets that. It is loaded again when the choice changes, when `every` milliseconds have passed, or when the
 * function is called with `true`. A response that a later one has overtaken is dropped.
 */
export function refresher({ every, choose = () => '', load, render, fail }) {
  let latest = { choice: null, due: 0 };
  return async (isForced) => {
    const choice = choose();
    if (isForced !== true && choice === latest.choice && performance.now() < latest.due) return;
    const attempt = { choice, due: Infinity };
    latest = attempt;
    try {
      const loaded = await load(choice);
      if (latest === attempt) render(loaded, choice);
      attempt.due = performance.now() + (typeof every === 'function' ? every(choice) : every);
    } catch (error) {
      if (latest === attempt) fail(error.status ? error.message : `This could not be loaded: ${error.message}.`);
      attempt.due = performance.now() + QUICK;
    }
  };
}
