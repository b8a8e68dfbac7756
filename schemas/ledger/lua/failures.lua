-- What is kept of a job that fails: all that is needed to run it again, and a note for operators.

local Failures = {}

local UNLOGGED = 'tokenspool:unlogged'
local MAX_UNLOGGED, MAX_RECENT = 100000, 100
local MAX_MESSAGE_BYTES = 1024

-- The fields that belong to one run of a job.
local OF_ONE_RUN = {
  'lane', 'popped', 'offered', 'deadline', 'caller', 'owner', 'worker', 'strike_limit', 'started',
  'seed', 'weights', 'first_chunk', 'length', 'prompt_tokens', 'lost_at', 'crowd', 'strikes',
  'adapter', 'refusers', 'refusal',
}

local function keep_for(name, retention)
  if call('PTTL', name) < retention then call('PEXPIRE', name, retention) end
end

local function push(list, note, most, retention)
  call('LPUSH', list, note)
  call('LTRIM', list, 0, most - 1)
  keep_for(list, retention)
end

local function list_for(tenant, note, retention)
  Index.prune('failed', tenant)
  keep_for(Index.key('failed', tenant), retention)
  push(key('failures', tenant or ''), note, MAX_RECENT, retention)
end

-- The note outlasts the job's release, so it leaves out the message, which may quote the job.
function Failures.keep(job, now, retention, ending)
  local priority = job.priority or (job.queue ~= 'takeover' and job.queue) or 'normal'
  call('HDEL', job.record, unpack(OF_ONE_RUN))
  call('HSET', job.record, 'state', 'done', 'seq', job.seq, 'priority', priority, 'failed', now,
    'code', ending.code, 'message', ending.message:sub(1, MAX_MESSAGE_BYTES))
  job.failed = now
  Index.add('failed', now, job.id, job.tenant)
  local note = cmsgpack.pack({
    id = job.id, model = job.model, tenant = job.tenant or nil, priority = priority,
    code = ending.code, time = now,
  })
  list_for(nil, note, retention)
  if job.tenant then list_for(job.tenant, note, retention) end
  if ending.in_redis then push(UNLOGGED, note, MAX_UNLOGGED, retention) end
end

-- A worker logs the failures that it causes. Those that happen here go to the next worker that asks.
function Failures.take_unlogged() return call('RPOP', UNLOGGED, MAX_REAPED) or {} end

-- Of the tenant `args[1]`, or of all. The newest is first, and has a message if its job is kept.
function Failures.recent(_, args)
  local failures = {}
  for index, note in ipairs(call('LRANGE', key('failures', args[1] or ''), 0, -1)) do
    local failure = cmsgpack.unpack(note)
    local failed, message = unpack(call('HMGET', key('job', failure.id), 'failed', 'message'))
    failure.message = tonumber(failed) == failure.time and message or nil
    failure.age = (clock() - failure.time) / 1000
    failures[index] = failure
  end
  return cmsgpack.pack(failures)
end

return Failures
