-- How a job ends. A finished job and its notice are kept for the retention. If the NOTIFY stream
-- has a consumer group, they also stay until every group has read and acknowledged the notice.

local Endings = {}

local EVENTS = { error = 'failed', cancelled = 'revoked' } -- By finish reason.
local STREAM_NODE_ENTRIES = 100
local MAX_EXPIRED = 50 -- In one call. Ending a job costs several times what reaping its lease does.
local FETCH_GRACE = 60 * 1000 -- For a consumer that has just read a job's id to fetch the job.

local function is_before(entry, other)
  local time, number = entry:match('(%d+)-(%d+)')
  local other_time, other_number = other:match('(%d+)-(%d+)')
  if time == other_time then return tonumber(number) < tonumber(other_number) end
  return tonumber(time) < tonumber(other_time)
end

-- Each of a stream's consumer groups, with the last entry that it has been given.
local function consumer_groups(stream)
  local groups = {}
  for _, fields in ipairs(call('EXISTS', stream) == 1 and call('XINFO', 'GROUPS', stream) or {}) do
    local facts = {}
    for index = 1, #fields, 2 do facts[fields[index]] = fields[index + 1] end
    groups[facts.name] = facts['last-delivered-id']
  end
  return groups
end

-- Answers whether the stream has a consumer group. It is trimmed once in a call.
local function trim_notices(stream, now, retention)
  local groups = consumer_groups(stream)
  local oldest = string.format('%d-0', math.max(now - retention, 0))
  for name, delivered in pairs(groups) do
    local pending = call('XPENDING', stream, name, '-', '+', 1)[1]
    local wanted = pending and pending[1] or delivered
    if is_before(wanted, oldest) then oldest = wanted end
  end
  call('XTRIM', stream, 'MINID', '~', oldest)
  if next(groups) then
    call('PERSIST', stream) -- Or the groups would vanish with it.
  elseif call('PTTL', stream) < retention then
    call('PEXPIRE', stream, retention)
  end
  return next(groups) ~= nil
end

local function expire_at(id, time)
  time = string.format('%d', time)
  call('PEXPIREAT', key('job', id), time)
  call('PEXPIREAT', key('stream', id), time)
end

local function notify(job, now, retention, reason)
  local stream = key('done', job.notify)
  local notice = call('XADD', stream, '*', 'id', job.id, 'finish_reason', reason)
  local tag = retention .. stream
  if known[tag] == nil then known[tag] = trim_notices(stream, now, retention) end
  if known[tag] then
    call('PERSIST', job.record)
    call('PERSIST', key('stream', job.id))
    call('HSET', job.record, 'notify', job.notify, 'notice', notice)
    call('ZADD', UNREAD, now + retention, job.id)
  end
end

local function is_unread(stream, notice)
  for name, delivered in pairs(consumer_groups(stream)) do
    if is_before(delivered, notice) or call('XPENDING', stream, name, notice, notice, 1)[1] then
      return true
    end
  end
end

local function expire_if_read(job, now)
  local notice = call('HGET', job.record, 'notice') -- A later job with the same id has none.
  local retention = limit(job.model, 'retention', DEFAULT_RETENTION)
  if notice and is_unread(key('done', job.notify), notice) then
    return call('ZADD', UNREAD, now + retention / 4, job.id)
  end
  if notice then expire_at(job.id, now + math.min(retention, FETCH_GRACE)) end
  call('ZREM', UNREAD, job.id)
end

function Endings.forget_if_idle(model)
  if call('EXISTS', key('leases', model)) == 1 then return end
  if call('EXISTS', key('parked', model), unpack(Queue.waiting_keys(model))) == 0 then
    call('SREM', MODELS, model)
    if call('EXISTS', MODELS) == 0 then Index.clear() end
  end
end

-- A finished job may stay for a day, so it is written afresh in the least room. A hash that once
-- held a long value stays a hash table, and a stream sets 4 KB aside for its next entries.
local function compact(job)
  call('DEL', job.record)
  call('HSET', job.record, 'format', job.format, 'model', job.model, 'digest', job.digest,
    'state', 'done', 'seq', job.seq)
  if job.losses > 0 then call('HSET', job.record, 'losses', job.losses) end
  if job.tenant then call('HSET', job.record, 'tenant', job.tenant) end
  local stream, copy = key('stream', job.id), key('copy', '')
  if job.seq < STREAM_NODE_ENTRIES and call('COPY', stream, copy, 'REPLACE') == 1 then
    call('RENAME', copy, stream)
  end
end

-- The last chunk is on the stream. `ending` has its `reason`, its `completion_tokens`, and for a
-- failure its `code` and `message`. It has `prompt_tokens` unless the record must tell them.
function Endings.finish(job, now, ending)
  Events.about_job(EVENTS[ending.reason] or 'succeeded', job.id, ending.code or ending.reason)
  if job.lease_id then
    call('ZREM', key('leases', job.model), job.id)
  else
    Queue.dequeue(job)
    if job.queue then Queue.refill_list(job.model, job.queue) end
  end
  if job.deadline then call('ZREM', key('deadlines', job.model), job.id) end
  if job.caller then
    call('SREM', key('caller', job.caller), job.id)
    if call('EXISTS', key('caller', job.caller)) == 0 then call('ZREM', CALLERS, job.caller) end
  end
  local retention = limit(job.model, 'retention', DEFAULT_RETENTION)
  local prompt_tokens = ending.prompt_tokens or call('HGET', job.record, 'prompt_tokens') or 0
  Index.remove('unfinished', job.submitted, job.id, job.tenant)
  if ending.code then Failures.keep(job, now, retention, ending) else compact(job) end
  if job.seq > 0 then call('DEL', key('tokens', job.id)) end
  expire_at(job.id, now + retention)
  Endings.forget_if_idle(job.model)
  job.state = 'done'
  Tenants.count(job, prompt_tokens, ending.completion_tokens)
  if job.notify then notify(job, now, retention, ending.reason) end
end

function Endings.abort(job, now, reason, failure)
  local chunk = { finish_reason = reason, completion_tokens = count_tokens(job), error = failure }
  -- If somebody has spoilt the stream, the job ends all the same, or no reap would get past it.
  add_chunk(redis.pcall, job, job.seq + 1, cmsgpack.pack(chunk))
  Endings.finish(job, now, {
    reason = reason, completion_tokens = chunk.completion_tokens, in_redis = true,
    code = failure and failure.code, message = failure and failure.message,
  })
end

function Endings.fail(job, now, code, message)
  Endings.abort(job, now, 'error', { code = code, message = message })
end

function Endings.expire_if_late(job, now)
  if job.state == 'queued' and job.deadline and job.deadline <= now then
    Endings.fail(job, now, 'expired', 'no worker started the job before it expired')
  end
end

local function fail_if_unfinished(id, cause)
  local job = find(id)
  if job and job.state ~= 'done' then Endings.fail(job, clock(), 'ledger_failed', cause) end
end

-- Answers as `act` does, or false after an error in it. Lua does not roll back, so one job's error
-- must not keep the others of a call from their answers. That job fails, and the caller is told.
function Endings.contained(id, act, ...)
  local survived, answer = pcall(act, ...)
  if survived then return answer end
  local cause = type(answer) == 'table' and answer.err or tostring(answer)
  known.faults = known.faults or {}
  table.insert(known.faults, id)
  table.insert(known.faults, cause)
  pcall(fail_if_unfinished, id, cause)
  return false
end

-- Visits the jobs of a sorted set up to a score, and drops those whose record is deleted or spoilt.
function Endings.each_job(set, up_to, visit, most)
  for _, id in ipairs(call('ZRANGE', set, '-inf', up_to, 'BYSCORE', 'LIMIT', 0, most or MAX_REAPED)) do
    local job = Endings.contained(id, find, id)
    if job then Endings.contained(id, visit, job) else call('ZREM', set, id) end
  end
end

-- For every model, since one that has no worker has nobody else to do it. Answers with how many
-- jobs it ended, and stops after MAX_EXPIRED or so.
function Endings.expire_late_jobs()
  local now, count = clock(), 0
  Endings.each_job(UNREAD, now, function(job) expire_if_read(job, now) end)
  for _, model in ipairs(call('SMEMBERS', MODELS)) do
    Endings.each_job(key('deadlines', model), now, function(job)
      Endings.expire_if_late(job, now)
      if job.state == 'done' then count = count + 1 end
    end, MAX_EXPIRED)
    if count >= MAX_EXPIRED then break end
  end
  return count
end

return Endings
