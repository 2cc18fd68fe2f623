-- What the script can be asked to do.

local PEEK = 0
-- An instance uses a batch for one second. The margin lets its return arrive.
local LEASE_LASTS = 3e6
local hold_lasts = tonumber(ARGV[3])

-- Spends the charge and a batch of up to `amount` more, and returns the batch's size. All batches that are out stay
-- within a tenth of the burst, and one instance gets at most half of what is left of that.
local function lease(c)
  spend(c, c.units)
  local batch = min(c.amount, remaining(c), floor((floor(c.capacity / 10) - c.leased + 1) / 2))
  if batch <= 0 then return 0 end
  spend(c, batch)
  add_claim(c, LEASE, batch, LEASE_LASTS)
  return batch
end

-- Returns what the caller needs later: the size of a batch, or the mark for a refund.
local function commit(c)
  if c.mode == LEASE then return lease(c) end
  local mark = c.algorithm == TOKEN_BUCKET and free_at(c, c.capacity) or c.at
  if c.mode ~= HOLD then
    spend(c, c.units)
  elseif c.units > 0 then
    add_claim(c, HOLD, c.units, hold_lasts)
  end
  return min(mark, NEVER)
end

local function end_lease(c)
  local claim = drop_claim(c)
  if claim then refill(c, min(c.back, claim.units), 0) end
end

-- Judges every charge, and commits them only if none refuses. Replies with four numbers for each: the cause of a
-- refusal or 0, the units left, the microseconds to wait or -1 for never, and what `commit` returned, or for a peek
-- the units that are spent or held.
local function take()
  local cells, admit, reply = {}, true, {}
  for index = 1, #KEYS / 2 do
    local c = load(index)
    -- A hold is there already if this call is a repeat, after a connection was closed.
    if c.mode == LEASE then end_lease(c) elseif c.mode == HOLD then drop_claim(c) end
    if is_fixed(c) and align(c, c.ends, c.later) and c.mode ~= PEEK then c.dirty = true end
    c.cause, c.free = obstacle(c)
    cells[index], admit = c, admit and (c.shadow or not c.cause)
  end
  for index, c in ipairs(cells) do
    local extra = c.mode == PEEK and occupied(c) + c.held or admit and not c.cause and commit(c) or 0
    local left = (c.cause == LOCKED or c.cause == QUEUED or c.cause == SHARE) and 0 or remaining(c)
    local free = c.free or free_at(c, left < c.capacity and left + c.held + 1 or 0)
    reply[4 * index - 3], reply[4 * index - 2] = c.cause or 0, left
    reply[4 * index - 1], reply[4 * index] = free >= NEVER and -1 or max(free - now, 0), extra
    -- A peek must not move a cell to the caller's numbers or calendar. But a log may have been trimmed, so
    -- its cell is saved.
    if c.mode ~= PEEK or c.algorithm == SLIDING_LOG then save(c) end
  end
  for _, c in ipairs(cells) do add_balance(reply, c) end
  return reply
end

if operation == 'take' then return take() end

-- A sorted set of the addresses from which one account has logged in, scored by the time.
if operation == 'known' or operation == 'remember' or operation == 'reserve' then
  local key, address, lasts, most = KEYS[1], ARGV[4], tonumber(ARGV[5]), tonumber(ARGV[6])
  local adds = operation == 'remember'
  if operation == 'reserve' then
    redis.call('ZREMRANGEBYSCORE', key, 0, whole(now - lasts))
    adds = redis.call('ZSCORE', key, address) or redis.call('ZCARD', key) < most
  end
  if adds then
    redis.call('ZADD', key, whole(now), address)
    redis.call('ZREMRANGEBYRANK', key, 0, -most - 1)
    redis.call('PEXPIRE', key, whole(lasts / 1000))
  end
  local at = tonumber(redis.call('ZSCORE', key, address))
  return { at and at + lasts > now and 1 or 0 }
end

-- Proves that scripts can run and write.
if operation == 'probe' then
  redis.call('SET', KEYS[1], 1, 'PX', 1000)
  return {}
end

-- Ends a hold once, whether it is still there, has expired and was given back, or was never in this cell.
local function settle(c)
  local is_due = drop_claim(c) or drop_mark(c, LAPSED) or take_receipt(c)
  if not is_due or (c.is_long and is_fixed(c) and has_window_ended(c)) then return end
  if c.is_long and is_fixed(c) then align(c, c.ends, c.later) end
  spend(c, c.amount)
end

local reply = {}
for index = 1, #KEYS / 2 do
  local c = load(index)
  if operation == 'settle' then
    settle(c)
  elseif operation == 'renew' then
    if drop_claim(c) or drop_mark(c, LAPSED) then add_claim(c, HOLD, c.units, hold_lasts) end
  elseif operation == 'return' then
    end_lease(c)
  elseif operation == 'refund' then
    refund(c, c.units, c.amount)
  elseif operation == 'reset' then
    if c.algorithm == SLIDING_LOG then redis.call('DEL', c.log) end
    c.used, c.rest, c.locked_until, c.strikes, c.dirty = 0, 0, 0, 0, true
    if c.is_long then forbid_restoring(c) end
  end
  save(c)
  add_balance(reply, c)
end
return reply
