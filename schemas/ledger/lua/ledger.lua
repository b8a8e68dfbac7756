#!lua name=tokenspool

-- The ledger: every change of a job's state is one atomic call of a function in this file.
--
-- Keys, each under `tokenspool:`. What a user names always comes last, so names cannot collide.
--
--   job:<id>                hash     the record (below)
--   stream:<id>             stream   the chunks, as entries 1-0, 2-0, ...
--   tokens:<id>             string   the token ids that the chunks cover, 4 bytes each
--   part:<seq>:<owner>      string   what has arrived of a chunk that is sent in parts
--   done:<name>             stream   the ids of finished jobs that asked for NOTIFY <name>
--   queue:<model><suffix>   list     Celery's messages; one list per lane (see "Lanes")
--   waiting:<lane>:<model>  zset     the jobs that wait in that lane, by their place in line
--   backlog:<rank>:<model>  zset     the jobs that wait behind that line, by age (see "Groups")
--   group:<rank>:<model><separator><name>   zset   one group's part of the backlog
--   turns:<rank>:<model>    zset     the groups in the backlog, by whose turn is next
--   resuming:<model>        hash     the started jobs that wait in a line -> their rank
--   affinity:<model><separator><key>   string   the worker and the job that last had this key
--   offers:<worker>         channel  jobs that this worker should claim (see "Routing")
--   deadlines:<model>       zset     the queued jobs that have EXPIRES, by deadline
--   leases:<model>          zset     the jobs that have an owner, by the end of its lease
--   parked:<model>          hash     jobs that need another worker -> the weights that they need
--   pin:<name>              hash     a model -> the fingerprint on which jobs with this PIN run
--   caller:<name>           set      the unfinished jobs with this CALLER (see "Callers")
--   callers                 zset     the callers that have a LEASE, by its end
--   unread                  zset     finished jobs that are kept for a consumer group (see "Ending")
--   limits:<model>          hash     retention, max_queued and slots, as the model's workers set them
--   capacity:<model>        string   the slots of the model's workers, cached for a moment
--   rejected:<model>        list     the last things found in a queue that were not our messages
--   wake:<random>           stream   what a Python client adds to, to interrupt its own XREAD
--   cancelled:<model>       channel  the owner of each job that is cancelled while it runs
--   copy:                   stream   exists only within a call (see `compact`)
--   models                  set      the models that have unfinished jobs
--   served                  zset     the models that lately had a worker, by when that is forgotten
--   workers, worker:<name>  zset, string   the live workers, and what each last said of itself
--
-- A record holds: format, model, payload, digest, state, submitted, server; if they were given:
-- notify, deadline, interval, trace, usage, group, affinity, pin, caller; while it waits: lane,
-- popped; once it has been offered to a worker: offered; from its first claim: priority, started,
-- seed, weights, seq, first_chunk, length; once it has lost an owner: losses, lost_at, crowd,
-- strikes; while it is owned: owner, strike_limit. A finished job keeps only format, model, digest,
-- state, seq and losses, and for a consumer group, notify and notice.
-- Times are milliseconds on Redis's clock. Chunks are opaque here, and so are jobs but for the
-- names of their fields.

local VERSION = 7
local FORMAT = 2 -- Of a record and of its job. formats.py says what a job of format 1 means.

local LEASE = 5000
local POP_GRACE = 2000
local DEFAULT_RETENTION = 24 * 3600 * 1000
local DEFAULT_MAX_QUEUED = 1000000
local MAX_JOB_BYTES = 8 * 1024 * 1024
local MAX_BUNDLED_BYTES = 4 * 1024 * 1024
local MAX_NAME_BYTES = 1024
local MAX_REAPED = 1000 -- Per kind and call, since Redis serves nobody else meanwhile.
local SUSPECT_LOSSES = 2
local CLEARING_TOKENS = 16 -- A job that has published this many since its last loss is no suspect.
local PART_LIFETIME = 60 * 1000
local STREAM_NODE_ENTRIES = 100
local DEFAULT_SLOTS, LONGEST_LINE = 4, 256
local AFFINITY_LIFETIME = 30 * 60 * 1000
local FETCH_GRACE = 60 * 1000 -- For a consumer that has just read a job's id to fetch the job.
local SEPARATOR = '\6\22' -- kombu's. A model's name cannot hold it.

local MODELS, SERVED, WORKERS = 'tokenspool:models', 'tokenspool:served', 'tokenspool:workers'
local CALLERS, UNREAD = 'tokenspool:callers', 'tokenspool:unread'

local call -- It is `redis.call`, which does not exist yet while the library loads.

local function key(kind, name) return 'tokenspool:' .. kind .. ':' .. name end

-- What stays true for the rest of this call, which may be about hundreds of jobs.
local known

local function clock()
  if not known.now then
    local time = call('TIME')
    known.now = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  return known.now
end

local function limit(model, name, default)
  local tag = name .. ':' .. model
  known[tag] = known[tag] or tonumber(call('HGET', key('limits', model), name)) or default
  return known[tag]
end

local function find(id)
  local record = key('job', id)
  local fields = call('HMGET', record, 'state', 'model', 'owner', 'seq', 'lane', 'deadline',
    'notify', 'digest', 'losses', 'priority', 'affinity', 'format', 'server', 'pin', 'caller')
  if not fields[1] then return nil end
  return {
    id = id, record = record, state = fields[1], model = fields[2], owner = fields[3],
    seq = tonumber(fields[4]) or 0, lane = fields[5], deadline = tonumber(fields[6]),
    notify = fields[7], digest = fields[8], losses = tonumber(fields[9]) or 0,
    priority = fields[10], affinity = fields[11], format = tonumber(fields[12]),
    server = fields[13], pin = fields[14], caller = fields[15],
  }
end

-- It cannot fail, since a job must be able to end even if somebody has spoilt this key.
local function count_tokens(job)
  return (tonumber(redis.pcall('STRLEN', key('tokens', job.id))) or 0) / 4
end

-- A number that changes whenever Redis may have lost writes: at each restart and each failover. It
-- is always 0 if an ACL denies INFO.
local function server()
  if not known.server then
    local info = redis.pcall('INFO', 'replication')
    local id = type(info) == 'string' and info:match('master_replid:(%x%x%x%x%x%x%x)')
    known.server = tostring(id and tonumber(id, 16) + 1 or 0)
  end
  return known.server
end

-- A lost chunk is made again under its old number, perhaps with other text. So a chunk that is not
-- written by the server which took its job names its own, and a reader can tell the two apart.
local function add_chunk(send, job, seq, chunk)
  local stream, entry = key('stream', job.id), seq .. '-0'
  if job.server == server() then return send('XADD', stream, entry, 'chunk', chunk) end
  return send('XADD', stream, entry, 'chunk', chunk, 'era', server())
end

---------------------------------------------------------------------------------------------------
-- Weights
--
-- A worker names its weights as `<fingerprint> in <dtype>`. A started job needs the same, and a
-- pinned one only the fingerprint.

local function split_weights(weights)
  local fingerprint, dtype = weights:match('^(.*) in (.-)$')
  return fingerprint or weights, dtype
end

-- A job of format 1 has only the first 16 digits of today's fingerprint.
local function has_weights(worker, needed)
  local own, own_dtype = split_weights(worker.weights)
  local fingerprint, dtype = split_weights(needed)
  if #fingerprint == 16 then own = own:sub(1, 16) end
  return own == fingerprint and (not dtype or own_dtype == dtype)
end

-- With less context than a started job's `length`, a worker would cut the job short.
local function can_run(worker, id, needed)
  local length = tonumber(call('HGET', key('job', id), 'length'))
  return has_weights(worker, needed) and (length or 0) <= (worker.context or math.huge)
end

-- What a job asks of the worker that claims it. The first claim of a pin decides for all its jobs.
local function weights_needed(job, worker)
  if job.seq > 0 then return call('HGET', job.record, 'weights') end
  if not job.pin then return nil end
  local pin = key('pin', job.pin)
  call('HSETNX', pin, job.model, (split_weights(worker.weights)))
  call('PEXPIRE', pin, limit(job.model, 'retention', DEFAULT_RETENTION))
  return call('HGET', pin, job.model)
end

---------------------------------------------------------------------------------------------------
-- Lanes
--
-- Workers empty the lanes by rank. Every job first waits in the lane that is named for its
-- priority, and a started job that loses its owner goes to the front of that lane. The rank
-- `takeover` is for jobs that an earlier ledger started, which kept no note of their priority.
-- keys.py lists the same lanes for the workers.

local PRIORITIES = { 'high', 'normal', 'low' }
local LANES = { 'takeover', 'high', 'normal', 'low' }
local SUFFIXES = { takeover = '', high = '\6\0223', normal = '\6\0226', low = '\6\0229' } -- kombu's

local function queue_key(model, lane) return key('queue', model) .. SUFFIXES[lane] end
local function waiting_key(model, lane) return key('waiting:' .. lane, model) end

---------------------------------------------------------------------------------------------------
-- Waiting in line
--
-- Celery pops a message before its worker claims the job, and the worker may die in between. Places
-- in line are consecutive, so a waiting job was popped if its place is at most (the last place -
-- the list's length). Messages of jobs that no longer wait can only make that bound lower.

local function last_place(model, lane)
  return tonumber(call('ZRANGE', waiting_key(model, lane), '-1', '-1', 'WITHSCORES')[2]) or 0
end

local function last_popped(model, lane)
  return last_place(model, lane) - call('LLEN', queue_key(model, lane))
end

-- A job goes to the back of the line unless `in_front`.
local function line_up(model, lane, id, in_front)
  local quoted = cjson.encode(id)
  local message = '{"body":"[[],{},{}]","content-type":"application/json",'
    .. '"content-encoding":"utf-8","headers":{"task":"tokenspool.take","id":' .. quoted .. '},'
    .. '"properties":{"delivery_tag":' .. quoted .. ',"delivery_info":{}}}'
  local place = in_front and last_popped(model, lane) or last_place(model, lane) + 1
  call('ZADD', waiting_key(model, lane), place, id)
  call(in_front and 'RPUSH' or 'LPUSH', queue_key(model, lane), message)
end

---------------------------------------------------------------------------------------------------
-- Groups
--
-- A line is first come, first served, so it is kept short: about as many jobs as one worker takes
-- at once. The others wait in a backlog, and as the line shortens, their groups take turns to send
-- it a job. Jobs with no group are in the one named ''. Workers know nothing of all this.

local function backlog_key(model, rank) return key('backlog:' .. rank, model) end
local function turns_key(model, rank) return key('turns:' .. rank, model) end
local function group_key(model, rank, name)
  return key('group:' .. rank, model .. SEPARATOR .. name)
end

-- The score that puts a new member at the end of a sorted set.
local function next_score(set)
  return (tonumber(call('ZRANGE', set, '-1', '-1', 'WITHSCORES')[2]) or 0) + 1
end

local function room_in_line(model, rank)
  local length = math.min(limit(model, 'slots', DEFAULT_SLOTS), LONGEST_LINE)
  return length - call('LLEN', queue_key(model, rank))
end

local function has_backlog(model, rank) return call('EXISTS', turns_key(model, rank)) == 1 end

local function join_backlog(model, rank, id, group)
  local backlog, members, turns =
    backlog_key(model, rank), group_key(model, rank, group), turns_key(model, rank)
  local place = next_score(backlog)
  call('ZADD', backlog, place, id)
  if call('EXISTS', members) == 0 then call('ZADD', turns, next_score(turns), group) end
  call('ZADD', members, place, id)
end

local function leave_backlog(job)
  if call('ZREM', backlog_key(job.model, job.lane), job.id) == 0 then return end
  local group = call('HGET', job.record, 'group') or ''
  local members = group_key(job.model, job.lane, group)
  call('ZREM', members, job.id)
  if call('EXISTS', members) == 0 then call('ZREM', turns_key(job.model, job.lane), group) end
end

local function refill_line(model, rank)
  if not has_backlog(model, rank) then return end
  local turns, room = turns_key(model, rank), room_in_line(model, rank)
  while room > 0 do
    local group = call('ZPOPMIN', turns)[1]
    if not group then return end
    local members, back = group_key(model, rank, group), next_score(turns)
    local alone = back == 1 -- Then it has all the turns, and takes them at once.
    local taken = call('ZPOPMIN', members, alone and room or 1)
    for index = 1, #taken, 2 do
      call('ZREM', backlog_key(model, rank), taken[index])
      line_up(model, rank, taken[index])
      room = room - 1
    end
    if call('EXISTS', members) == 1 then call('ZADD', turns, back, group) end
  end
end

local function refill_lines(model)
  for _, rank in ipairs(PRIORITIES) do refill_line(model, rank) end
end

---------------------------------------------------------------------------------------------------
-- Starting and ceasing to wait

-- The keys that hold a model's waiting jobs, but for the parked ones. All are sorted sets.
local function waiting_keys(model)
  local keys = {}
  for _, lane in ipairs(LANES) do keys[#keys + 1] = waiting_key(model, lane) end
  for _, rank in ipairs(PRIORITIES) do keys[#keys + 1] = backlog_key(model, rank) end
  return keys
end

local function count_waiting(model)
  local count = 0
  for _, set in ipairs(waiting_keys(model)) do count = count + call('ZCARD', set) end
  return count
end

local function enqueue(job, lane, in_front)
  line_up(job.model, lane, job.id, in_front)
  call('HSET', job.record, 'lane', lane)
  if job.state == 'running' then call('HSET', key('resuming', job.model), job.id, lane) end
end

local function dequeue(job)
  if not job.lane then return call('HDEL', key('parked', job.model), job.id) end
  local waiting = waiting_key(job.model, job.lane)
  if call('ZREM', waiting, job.id) == 0 then leave_backlog(job) end
  if job.state == 'running' then call('HDEL', key('resuming', job.model), job.id) end
  call('HDEL', job.record, 'lane', 'popped')
  -- What is left in the list is for jobs that were cancelled, and no worker need wade through it.
  if call('EXISTS', waiting) == 0 then call('UNLINK', queue_key(job.model, job.lane)) end
end

local function put_back(job)
  dequeue(job)
  enqueue(job, job.lane, true)
end

local function disown(job)
  call('ZREM', key('leases', job.model), job.id)
  call('HDEL', job.record, 'owner', 'strike_limit')
end

local function hand_over(job)
  disown(job)
  enqueue(job, job.priority or 'takeover', true)
end

---------------------------------------------------------------------------------------------------
-- Ending
--
-- A finished job and its notice are kept for the retention. If the NOTIFY stream has a consumer
-- group, they also stay until every group has read and acknowledged the notice.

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
  local groups, oldest = consumer_groups(stream), string.format('%d-0', math.max(now - retention, 0))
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
  call('PEXPIREAT', key('job', id), time)
  call('PEXPIREAT', key('stream', id), time)
end

local function notify(job, now, retention)
  local stream = key('done', job.notify)
  local notice, tag = call('XADD', stream, '*', 'id', job.id), retention .. stream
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

local function forget_if_idle(model)
  if call('EXISTS', key('leases', model)) == 1 then return end
  if call('EXISTS', key('parked', model), unpack(waiting_keys(model))) == 0 then
    call('SREM', MODELS, model)
  end
end

-- A finished job may stay for a day, so it is written afresh in the least room. A hash that once
-- held a long value stays a hash table, and a stream sets 4 KB aside for its next entries.
local function compact(job)
  call('DEL', job.record)
  call('HSET', job.record, 'format', job.format, 'model', job.model, 'digest', job.digest,
    'state', 'done', 'seq', job.seq)
  if job.losses > 0 then call('HSET', job.record, 'losses', job.losses) end
  local stream, copy = key('stream', job.id), key('copy', '')
  if job.seq < STREAM_NODE_ENTRIES and call('COPY', stream, copy, 'REPLACE') == 1 then
    call('RENAME', copy, stream)
  end
end

-- The last chunk is on the stream.
local function finish(job, now)
  if job.owner then
    call('ZREM', key('leases', job.model), job.id)
  else
    dequeue(job)
    if job.lane then refill_line(job.model, job.lane) end
  end
  if job.deadline then call('ZREM', key('deadlines', job.model), job.id) end
  if job.caller then
    call('SREM', key('caller', job.caller), job.id)
    if call('EXISTS', key('caller', job.caller)) == 0 then call('ZREM', CALLERS, job.caller) end
  end
  local retention = limit(job.model, 'retention', DEFAULT_RETENTION)
  compact(job)
  if job.seq > 0 then call('DEL', key('tokens', job.id)) end
  expire_at(job.id, now + retention)
  forget_if_idle(job.model)
  job.state = 'done'
  if job.notify then notify(job, now, retention) end
end

local function abort(job, now, reason, failure)
  local chunk = { finish_reason = reason, completion_tokens = count_tokens(job), error = failure }
  -- If somebody has spoilt the stream, the job ends all the same, or no reap would get past it.
  add_chunk(redis.pcall, job, job.seq + 1, cmsgpack.pack(chunk))
  finish(job, now)
end

local function fail(job, now, code, message)
  abort(job, now, 'error', { code = code, message = message })
end

local function expire_if_late(job, now)
  if job.state == 'queued' and job.deadline and job.deadline <= now then
    fail(job, now, 'expired', 'no worker started the job before it expired')
  end
end

local function fail_if_unfinished(id, cause)
  local job = find(id)
  if job and job.state ~= 'done' then fail(job, clock(), 'ledger_failed', cause) end
end

-- Answers as `act` does, or false after an error in it. Lua does not roll back, so one job's error
-- must not keep the others of a call from their answers. That job fails, and the caller is told.
local function guarded(id, act, ...)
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
local function each_job(set, up_to, visit)
  for _, id in ipairs(call('ZRANGE', set, '-inf', up_to, 'BYSCORE', 'LIMIT', 0, MAX_REAPED)) do
    local job = guarded(id, find, id)
    if job then guarded(id, visit, job) else call('ZREM', set, id) end
  end
end

-- For every model, since one that has no worker has nobody else to do it. Answers with how many
-- jobs it ended, and stops after MAX_REAPED or so.
local function expire_late_jobs()
  local now, count = clock(), 0
  each_job(UNREAD, now, function(job) expire_if_read(job, now) end)
  for _, model in ipairs(call('SMEMBERS', MODELS)) do
    each_job(key('deadlines', model), now, function(job)
      expire_if_late(job, now)
      if job.state == 'done' then count = count + 1 end
    end)
    if count >= MAX_REAPED then break end
  end
  return count
end

---------------------------------------------------------------------------------------------------
-- Losing an owner
--
-- When an engine or a worker dies, any of its jobs may be the cause. A job that is in two deaths
-- with no progress between them is a suspect. Its `crowd` is how many suspects may run together
-- when it runs again, and halves with each death. At 0 it runs alone, and only a death there counts
-- against it. worker/delivery/poison_jobs.py is the other half of this.

-- How many more tokens would clear the job. `lost_at` is how many it had at its last loss.
local function tokens_to_clear(job)
  local lost_at = tonumber(call('HGET', job.record, 'lost_at'))
  return CLEARING_TOKENS - (lost_at and count_tokens(job) - lost_at or 0)
end

local function count_loss(job)
  if tokens_to_clear(job) <= 0 then
    job.losses = 0
    call('HDEL', job.record, 'crowd', 'strike_limit')
  end
  job.losses = job.losses + 1
  call('HSET', job.record, 'losses', job.losses, 'lost_at', count_tokens(job))
  return true
end

local function fail_or_hand_over(job, now, suspects)
  local crowd, strike_limit = unpack(call('HMGET', job.record, 'crowd', 'strike_limit'))
  strike_limit = tonumber(strike_limit)
  if strike_limit and call('HINCRBY', job.record, 'strikes', 1) >= strike_limit then
    local times = strike_limit == 1 and 'once' or strike_limit .. ' times'
    fail(job, now, 'too_many_attempts', 'the engine died ' .. times .. ' running only this job')
  else
    crowd = math.min(tonumber(crowd) or suspects, suspects)
    call('HSET', job.record, 'crowd', math.floor(crowd / 2))
    hand_over(job)
  end
end

-- The jobs have died together.
local function lose_owner(jobs, now)
  local suspects = {}
  for _, job in ipairs(jobs) do
    if guarded(job.id, count_loss, job) then
      if job.losses < SUSPECT_LOSSES then
        guarded(job.id, hand_over, job)
      else
        suspects[#suspects + 1] = job
      end
    end
  end
  -- Last, and so in front: the next trial runs on the new engine before it has other jobs to lose.
  for _, job in ipairs(suspects) do guarded(job.id, fail_or_hand_over, job, now, #suspects) end
end

---------------------------------------------------------------------------------------------------
-- For producers

local UTF8_CHARACTERS = {
  '[\194-\223][\128-\191]',
  '\224[\160-\191][\128-\191]',
  '[\225-\236\238\239][\128-\191][\128-\191]',
  '\237[\128-\159][\128-\191]',
  '\240[\144-\191][\128-\191][\128-\191]',
  '[\241-\243][\128-\191][\128-\191][\128-\191]',
  '\244[\128-\143][\128-\191][\128-\191]',
}

local NAME_RULE = ' must be 1 to ' .. MAX_NAME_BYTES .. ' bytes of UTF-8'
local NAMED_OPTIONS = { 'NOTIFY', 'GROUP', 'AFFINITY', 'PIN', 'CALLER' }

-- A W3C trace context: version, trace id, parent span and flags. A later version may add to it.
local TRACEPARENT = '^%x%x%-' .. ('%x'):rep(32) .. '%-' .. ('%x'):rep(16) .. '%-%x%x'

local function is_name(text)
  if #text == 0 or #text > MAX_NAME_BYTES then return false end
  if text:find('^[%z\1-\127]*$') then return true end
  for _, character in ipairs(UTF8_CHARACTERS) do
    if not text:find('[\128-\255]') then return true end
    text = text:gsub(character, '.')
  end
  return not text:find('[\128-\255]')
end

-- Returns the options, with times in milliseconds, or nothing and what is wrong with the arguments.
local function submit_options(args)
  if #args < 3 or #args % 2 == 0 then
    return nil, 'expected <model> <id> <job> [PRIORITY high|normal|low] [NOTIFY <name>] '
      .. '[EXPIRES <seconds>] [INTERVAL <seconds>] [GROUP <name>] [AFFINITY <key>] '
      .. '[PIN <name>] [CALLER <name> [LEASE <seconds>]] [TRACE <traceparent>] [USAGE yes|no] '
      .. '[FORMAT 1|2]'
  end
  local options = { PRIORITY = 'normal', NOTIFY = false, EXPIRES = false, INTERVAL = false,
    GROUP = false, AFFINITY = false, PIN = false, CALLER = false, LEASE = false, TRACE = false,
    USAGE = 'no', FORMAT = FORMAT }
  for index = 4, #args, 2 do
    local name = args[index]:upper()
    if options[name] == nil then
      return nil, 'the options are PRIORITY, NOTIFY, EXPIRES, INTERVAL, GROUP, AFFINITY, PIN, '
        .. 'CALLER, LEASE, TRACE, USAGE and FORMAT'
    end
    options[name] = args[index + 1]
  end
  if not is_name(args[1]) then return nil, 'the model' .. NAME_RULE end
  if args[1]:find('[%z\1-\31]') then return nil, 'the model must hold no control character' end
  if not is_name(args[2]) then return nil, 'the id' .. NAME_RULE end
  for _, name in ipairs(NAMED_OPTIONS) do
    if options[name] and not is_name(options[name]) then return nil, name .. NAME_RULE end
  end
  if options.TRACE and not (is_name(options.TRACE) and options.TRACE:find(TRACEPARENT)) then
    return nil, 'TRACE must be a W3C traceparent'
  end
  options.PRIORITY, options.USAGE = options.PRIORITY:lower(), options.USAGE:lower()
  if options.USAGE ~= 'yes' and options.USAGE ~= 'no' then return nil, 'USAGE must be yes or no' end
  if not SUFFIXES[options.PRIORITY] or options.PRIORITY == 'takeover' then
    return nil, 'PRIORITY must be high, normal or low'
  end
  options.FORMAT = tonumber(options.FORMAT)
  if options.FORMAT ~= 1 and options.FORMAT ~= FORMAT then return nil, 'FORMAT must be 1 or 2' end
  if options.LEASE and not options.CALLER then return nil, 'LEASE needs CALLER' end
  for _, name in ipairs({ 'EXPIRES', 'INTERVAL', 'LEASE' }) do
    if options[name] then
      local seconds = tonumber(options[name]) or 0
      if not (seconds > 0 and seconds <= 1e9) then
        return nil, name .. ' must be a number of seconds, above 0 and at most 1e9'
      end
      options[name] = math.ceil(seconds * 1000)
    end
  end
  return options
end

local function submit(_, args)
  local options, fault = submit_options(args)
  if not options then return redis.error_reply('INVALID ' .. fault) end
  local model, id, payload = args[1], args[2], args[3]
  if #payload > MAX_JOB_BYTES then
    return redis.error_reply(
      'TOOLARGE the job takes ' .. #payload .. ' bytes; the limit is ' .. MAX_JOB_BYTES)
  end

  local record, digest = key('job', id), redis.sha1hex(payload)
  local earlier = call('HMGET', record, 'model', 'digest')
  if earlier[1] == model and earlier[2] == digest then return 'exists' end
  if earlier[1] then return redis.error_reply('CONFLICT another job has this id') end

  local queued = known['queued:' .. model]
    or count_waiting(model) - call('HLEN', key('resuming', model))
  if queued >= limit(model, 'max_queued', DEFAULT_MAX_QUEUED) then
    return redis.error_reply('FULL the queue is at its limit of ' .. queued .. ' jobs')
  end

  local now = clock()
  call('DEL', key('stream', id), key('tokens', id))
  local fields = { 'format', options.FORMAT, 'model', model, 'payload', payload, 'digest', digest,
    'state', 'queued', 'submitted', now, 'server', server(), 'lane', options.PRIORITY }
  local deadline = options.EXPIRES and now + options.EXPIRES
  local optional = { notify = options.NOTIFY, interval = options.INTERVAL, deadline = deadline,
    group = options.GROUP, affinity = options.AFFINITY, trace = options.TRACE,
    pin = options.PIN, caller = options.CALLER, usage = options.USAGE == 'yes' and 1 }
  for name, value in pairs(optional) do
    if value then fields[#fields + 1], fields[#fields + 2] = name, value end
  end
  if deadline then call('ZADD', key('deadlines', model), deadline, id) end
  if options.CALLER then call('SADD', key('caller', options.CALLER), id) end
  if options.LEASE then call('ZADD', CALLERS, now + options.LEASE, options.CALLER) end
  if not known['queued:' .. model] then call('SADD', MODELS, model) end
  known['queued:' .. model] = queued + 1
  call('HSET', record, unpack(fields))
  if has_backlog(model, options.PRIORITY) or room_in_line(model, options.PRIORITY) <= 0 then
    join_backlog(model, options.PRIORITY, id, options.GROUP or '')
  else
    line_up(model, options.PRIORITY, id)
  end
  return 'queued'
end

-- A function of one id that answers with the status before `act`. Asking is enough to expire a
-- job, so a reader sees it end even if no worker is left.
local function about_job(act)
  return function(_, args)
    if #args ~= 1 then return redis.error_reply('INVALID expected <id>') end
    local job, now = find(args[1]), clock()
    if not job then return 'unknown' end
    expire_if_late(job, now)
    local before = job.state
    if act then act(job, now) end
    return before
  end
end

local function cancel(job, now)
  if job.state == 'done' then return end
  abort(job, now, 'cancelled')
  -- Only a short cut, which an ACL may deny: the owner also learns when it publishes or renews.
  if job.owner then redis.pcall('PUBLISH', key('cancelled', job.model), job.owner) end
end

local function release(job)
  if job.state ~= 'done' then return end
  call('UNLINK', job.record, key('stream', job.id))
  if job.notify then call('ZREM', UNREAD, job.id) end
end

local function live_workers()
  local workers = {}
  for _, name in ipairs(call('ZRANGE', WORKERS, 0, -1)) do
    local presence = call('GET', key('worker', name))
    if presence then workers[#workers + 1] = cmsgpack.unpack(presence) end
  end
  return workers
end

local function describe_queue(model, now)
  local waiting = { takeover = call('HLEN', key('parked', model)), high = 0, normal = 0, low = 0 }
  local queue = { model = model, waiting = waiting, running = call('ZCARD', key('leases', model)) }
  local resuming = {} -- By rank.
  for _, rank in ipairs(call('HVALS', key('resuming', model))) do
    resuming[rank] = (resuming[rank] or 0) + 1
    waiting[rank], waiting.takeover = waiting[rank] - 1, waiting.takeover + 1
  end

  local function add(set, rank)
    local count = call('ZCARD', set)
    waiting[rank] = waiting[rank] + count
    if count == 0 or rank == 'takeover' then return end
    -- Started jobs stand in front, and have no part in the age of the queue.
    for _, id in ipairs(call('ZRANGE', set, 0, resuming[rank] or 0)) do
      local state, submitted = unpack(call('HMGET', key('job', id), 'state', 'submitted'))
      if state == 'queued' then
        queue.oldest = math.max(queue.oldest or 0, now - submitted)
        return
      end
    end
  end
  for _, lane in ipairs(LANES) do add(waiting_key(model, lane), lane) end
  for _, rank in ipairs(PRIORITIES) do add(backlog_key(model, rank), rank) end
  return queue
end

-- The models that have had a worker within their retention time.
local function served() return call('ZRANGE', SERVED, clock(), '+inf', 'BYSCORE') end

local function overview()
  local queues = {}
  for _, model in ipairs(call('SMEMBERS', MODELS)) do
    queues[#queues + 1] = describe_queue(model, clock())
  end
  return cmsgpack.pack({ queues = queues, workers = live_workers() })
end

---------------------------------------------------------------------------------------------------
-- Callers
--
-- Some jobs can be read only by the process that sent them, such as a gateway with a request open.
-- It holds a lease on them. If it is killed, they are cancelled and deleted as the lease ends.

local function renew_caller(_, args)
  local seconds = #args == 2 and tonumber(args[2])
  if not (seconds and seconds > 0 and seconds <= 1e9) then
    return redis.error_reply('INVALID expected <caller> <seconds>')
  end
  call('ZADD', CALLERS, 'XX', clock() + seconds * 1000, args[1])
  return 'OK'
end

local function reap_callers(now)
  local name = call('ZRANGE', CALLERS, '-inf', now, 'BYSCORE', 'LIMIT', 0, 1)[1]
  if not name then return end
  for _, id in ipairs(call('SPOP', key('caller', name), MAX_REAPED)) do
    local job = guarded(id, find, id)
    if job and job.caller == name then
      guarded(id, cancel, job, now)
      release(job)
    end
  end
  if call('EXISTS', key('caller', name)) == 0 then call('ZREM', CALLERS, name) end
end

---------------------------------------------------------------------------------------------------
-- Routing
--
-- Any worker may pop a job, but another can be the better one to run it: the one that last ran the
-- job's AFFINITY key, or one that would not have to pause other jobs for it. The job is then
-- offered to that worker, once, and goes on waiting as a popped job. The worker that popped it puts
-- it back after a short wait, unless it has been claimed. See worker/delivery/offers.py.

local function affinity_key(job) return key('affinity', job.model .. SEPARATOR .. job.affinity) end

local function note_affinity(job, worker)
  local lifetime = math.min(AFFINITY_LIFETIME, limit(job.model, 'retention', DEFAULT_RETENTION))
  call('SET', affinity_key(job), cmsgpack.pack(worker, job.id), 'PX', lifetime)
end

-- A key whose last job has not ended is in use by many at once. It prefers no worker, or they would
-- all crowd onto one.
local function preferred_worker(job)
  local noted = job.affinity and call('GET', affinity_key(job))
  if not noted then return nil end
  local name, last_job = cmsgpack.unpack(noted)
  local state = call('HGET', key('job', last_job), 'state')
  if not state or state == 'done' then return name end
end

local function is_ready(name)
  local presence = call('GET', key('worker', name))
  return presence and cmsgpack.unpack(presence).ready
end

-- What workers say of themselves is up to a second old. But while jobs of a lower priority are
-- waiting, none can have room, or it would have taken them.
local function lower_jobs_wait(model, rank)
  if rank == 'low' then return false end
  local low = waiting_key(model, 'low')
  return call('EXISTS', low, rank == 'high' and waiting_key(model, 'normal') or low) > 0
end

local function worker_with_room(request)
  known.workers = known.workers or live_workers()
  for _, worker in ipairs(known.workers) do
    if worker.model == request.model and worker.name ~= request.name and worker.ready
      and worker.slots > worker.running then
      worker.running = worker.running + 1
      return worker.name
    end
  end
end

-- Answers whether the job was offered to another worker. The offer names a priority, and the worker
-- may pause jobs of a lower one.
local function offer_elsewhere(request, job)
  local pausing = request.pausing
  if not (job.affinity or pausing) or call('HEXISTS', job.record, 'offered') == 1 then
    return false
  end
  local rank, name = job.lane, preferred_worker(job)
  if name and not is_ready(name) then name = nil end
  local all_full = lower_jobs_wait(job.model, rank)
  if pausing and not all_full then
    if not name or name == request.name then name = worker_with_room(request) end
  end
  if not name or name == request.name then return false end
  local offer = ((pausing or all_full) and rank or 'low') .. ' ' .. job.id
  -- A worker that has died listens no more, though its presence lasts until its lease ends. An ACL
  -- may deny the channel, and then nothing is routed.
  local listeners = tonumber(redis.pcall('PUBLISH', key('offers', name), offer))
  if not listeners or listeners == 0 then return false end
  call('HSET', job.record, 'offered', 1)
  if job.affinity then note_affinity(job, name) end
  return true
end

---------------------------------------------------------------------------------------------------
-- For workers. Each takes one msgpack map.
-- Each answers in msgpack, and is safe to send again after a lost reply. If jobs met with errors
-- (see `guarded`), the reply is an array: that answer, and then each one's id and error.

local function owned(id, owner)
  local job = find(id)
  return job and job.owner == owner and job
end

-- Answers with the job, or false if it is not to be had, or true if it was offered to another.
local function claim_one(request, now, id, owner, seed)
  local job = find(id)
  if not job or job.model ~= request.model then return false end
  expire_if_late(job, now)
  if job.state == 'done' or (job.owner and job.owner ~= owner) then return false end

  local is_in_line = job.state == 'queued' and job.lane
  if is_in_line and request.name and offer_elsewhere(request, job) then return true end
  if is_in_line then job.priority = job.lane end
  if not job.owner then
    dequeue(job)
    local weights = weights_needed(job, request)
    if weights and not can_run(request, id, weights) then
      call('HSET', key('parked', job.model), id, weights)
      if is_in_line then call('HSET', job.record, 'priority', job.priority) end
      return false
    end
  end
  if job.state == 'queued' then
    call('HSET', job.record, 'owner', owner, 'weights', request.weights,
      'state', 'running', 'priority', job.priority, 'started', now, 'seed', seed)
    if job.deadline then call('ZREM', key('deadlines', job.model), id) end
  elseif not job.owner then
    call('HSET', job.record, 'owner', owner, 'weights', request.weights)
  end
  call('ZADD', key('leases', job.model), now + LEASE, id)
  if job.affinity and request.name then note_affinity(job, request.name) end

  local payload, drawn, submitted, started, first_chunk, crowd, interval, trace, usage, length =
    unpack(call('HMGET', job.record, 'payload', 'seed', 'submitted', 'started', 'first_chunk',
      'crowd', 'interval', 'trace', 'usage', 'length'))
  local answer = {
    format = job.format, length = tonumber(length),
    payload = payload, seed = drawn, seq = job.seq, interval = tonumber(interval),
    trace = trace or nil, usage = usage or nil, priority = job.priority or nil,
    tokens = job.seq > 0 and call('GET', key('tokens', id)) or '',
    submitted = tonumber(submitted), queued = started - submitted, elapsed = now - started,
    first_chunk = first_chunk and first_chunk - submitted or nil,
    takeover = job.state == 'running' and not job.owner,
    suspect = job.losses >= SUSPECT_LOSSES and tokens_to_clear(job) > 0,
  }
  if answer.suspect then answer.crowd, answer.to_clear = tonumber(crowd), tokens_to_clear(job) end
  if #payload > (request.part_bytes or math.huge) then
    answer.payload, answer.incomplete = payload:sub(1, request.part_bytes), true
  end
  return answer
end

-- More of a job that was too large for the answer to its claim.
local function read_part(request)
  local job = guarded(request.id, owned, request.id, request.owner)
  if not job then return false end
  return call('HGET', job.record, 'payload'):sub(request.offset + 1, request.offset + request.size)
end

-- How many of the model's unfinished jobs fall to a worker with this many slots.
local function fair_share(model, slots)
  local capacity = call('GET', key('capacity', model))
  if not capacity then
    capacity = 0
    for _, worker in ipairs(live_workers()) do
      if worker.model == model then capacity = capacity + worker.slots end
    end
    call('SET', key('capacity', model), capacity, 'PX', 250)
  end
  local unfinished = count_waiting(model) + call('ZCARD', key('leases', model))
  return math.ceil(unfinished * slots / math.max(capacity, slots))
end

-- A line with a backlog may be empty for a moment, between a pop and its claim. Jobs that are popped
-- from a lower lane just then must not go ahead.
local function is_outranked(model, priority)
  for _, rank in ipairs(PRIORITIES) do
    if rank == priority then return false end
    if has_backlog(model, rank) then return true end
  end
end

-- Stops after the job that uses up `request.bytes`, and claims none that are outranked. The answers
-- are then fewer than the jobs.
local function claim(request, now)
  local claims, bytes = {}, request.bytes or math.huge
  local outranked = request.popped_from and is_outranked(request.model, request.popped_from)
  for index, entry in ipairs(outranked and {} or request.jobs) do
    local job = guarded(entry[1], claim_one, request, now, unpack(entry))
    claims[index] = job
    if type(job) == 'table' then
      bytes = bytes - #job.payload - #job.tokens
      if bytes <= 0 then break end
    end
  end
  refill_lines(request.model)
  return { claims, fair_share(request.model, request.slots) }
end

-- Answers whether the sender may go on. `length` is the most tokens that the job may come to hold.
local function publish_one(now, id, owner, seq, chunk, tokens, last, length)
  local job = owned(id, owner)
  if not job then return false end
  if seq <= job.seq then return true end
  if seq > job.seq + 1 then -- Redis has lost chunks that the owner no longer holds.
    hand_over(job)
    return false
  end
  -- The tokens go first: if that fails, the chunk that reports it can still take this number.
  if not last then call('APPEND', key('tokens', id), tokens) end
  add_chunk(call, job, seq, chunk)
  if last then
    finish(job, now)
  else
    call('HSET', job.record, 'seq', seq)
    if seq == 1 then call('HSET', job.record, 'first_chunk', now, 'length', length or 0) end
  end
  return true
end

-- Answers with the owners that must stop.
local function publish(request, now)
  local refused = {}
  for _, entry in ipairs(request.chunks) do
    if not guarded(entry[1], publish_one, now, unpack(entry)) then
      refused[#refused + 1] = entry[2]
    end
  end
  return refused
end

-- Gathers a chunk that is too large for one call, and publishes it when it is whole. Answers with
-- how many of its bytes are here, which a restart may have made fewer, or false to stop the sender.
local function gather(request, now, id, owner, seq, part, tokens, last, length)
  local gathered, job = key('part:' .. seq, owner), owned(id, owner)
  if not job or seq <= job.seq then
    call('UNLINK', gathered)
    return job and request.size or false
  end
  local size = call('STRLEN', gathered)
  if size == request.offset then size = call('APPEND', gathered, part) end
  call('PEXPIRE', gathered, PART_LIFETIME)
  if size < request.size then return size end
  return publish_one(now, id, owner, seq, call('GETDEL', gathered), tokens, last, length) and size
end

local function publish_part(request, now)
  return guarded(request.part[1], gather, request, now, unpack(request.part))
end

local function isolate(request)
  local job = owned(request.id, request.owner)
  if job then call('HSET', job.record, 'strike_limit', request.strike_limit) end
  return job and true or false
end

-- Also takes jobs that the sender popped and never claimed.
local function hand_back(request, now)
  local lost = {}
  local function take_back(id, owner, crashed)
    local job = find(id)
    if job and job.owner == owner then
      if crashed then lost[#lost + 1] = job else hand_over(job) end
    elseif job and job.lane then
      put_back(job)
    end
  end
  for _, entry in ipairs(request.jobs) do guarded(entry[1], take_back, unpack(entry)) end
  lose_owner(lost, now)
  return true
end

local function set_aside(request)
  local rejected = key('rejected', request.model)
  call('LPUSH', rejected, request.message)
  call('LTRIM', rejected, 0, 99)
  call('PEXPIRE', rejected, limit(request.model, 'retention', DEFAULT_RETENTION))
  return true
end

-- Says that a worker lives, and extends its leases, even lapsed ones that nobody has reaped yet.
-- Answers with the owners that must stop, and with the parked jobs that this worker could run.
local function renew(request, now)
  local worker = request.worker
  call('SET', key('worker', worker.name), cmsgpack.pack(worker), 'PX', LEASE)
  call('ZADD', WORKERS, now + LEASE, worker.name)
  call('ZREMRANGEBYSCORE', WORKERS, '-inf', now)
  call('PEXPIRE', WORKERS, LEASE)
  local limits = key('limits', worker.model)
  call('HSET', limits, 'retention', request.retention, 'max_queued', request.max_queued,
    'slots', worker.max_jobs or DEFAULT_SLOTS)
  local remembered = math.max(request.retention, LEASE)
  call('PEXPIRE', limits, remembered)
  call('ZADD', SERVED, now + remembered, worker.model)
  call('ZREMRANGEBYSCORE', SERVED, '-inf', now)
  if call('PTTL', SERVED) < remembered then call('PEXPIRE', SERVED, remembered) end

  local refused, offered = {}, {}
  for _, entry in ipairs(request.jobs) do
    if guarded(entry[1], owned, unpack(entry)) then
      call('ZADD', key('leases', worker.model), now + LEASE, entry[1])
    else
      refused[#refused + 1] = entry[2]
    end
  end
  local parked = call('HGETALL', key('parked', worker.model))
  for index = 1, #parked, 2 do
    if can_run(worker, parked[index], parked[index + 1]) then offered[#offered + 1] = parked[index] end
  end
  return { refused, offered }
end

-- For a worker that is finishing its jobs before it stops. Answers whether another worker could take
-- them over, and with the ids of the started jobs that need these weights and have no owner.
local function drain(request)
  local has_successor, orphans = false, {}
  for _, worker in ipairs(live_workers()) do
    has_successor = has_successor or (worker.name ~= request.name and worker.ready
      and worker.model == request.model and worker.weights == request.weights
      and (worker.context or 0) >= (request.context or 0))
  end
  for _, kind in ipairs({ 'parked', 'resuming' }) do
    for _, id in ipairs(call('HKEYS', key(kind, request.model))) do
      local weights, seq = unpack(call('HMGET', key('job', id), 'weights', 'seq'))
      if seq and can_run(request, id, weights) then orphans[#orphans + 1] = id end
    end
  end
  return { has_successor, orphans }
end

local function leave(request)
  call('ZREM', WORKERS, request.name)
  call('DEL', key('worker', request.name))
  return true
end

local function reap_parked(model, now)
  local parked = call('HGETALL', key('parked', model))
  if #parked == 0 then return end
  local workers = live_workers()
  local function is_served(weights)
    for _, worker in ipairs(workers) do
      if worker.model == model and has_weights(worker, weights) then return true end
    end
  end
  for index = 1, #parked, 2 do
    local job, weights = guarded(parked[index], find, parked[index]), parked[index + 1]
    if not job then
      call('HDEL', key('parked', model), parked[index])
    elseif not is_served(weights) then
      local who = job.seq > 0 and 'the job' or 'the request or batch of this job'
      local message = who .. ' started on ' .. weights .. ', which no worker has'
      local dtype = weights:match(' in (%w+)$')
      if dtype then message = message .. '; such jobs need those weights and --dtype ' .. dtype end
      fail(job, now, 'model_changed', message)
    end
  end
end

-- Version 6 could set a job aside in a lane such as `normal@2`. It goes back to the front of its own.
local function migrate(model)
  for _, lane in ipairs(LANES) do
    local aside = waiting_key(model, lane .. '@2')
    for _, id in ipairs(call('ZRANGE', aside, 0, -1, 'REV')) do
      local job = find(id)
      if job then enqueue(job, lane, true) end
    end
    call('UNLINK', aside, queue_key(model, lane) .. SEPARATOR .. '@2')
  end
end

local function migrate_all()
  for _, model in ipairs(call('SMEMBERS', MODELS)) do migrate(model) end
  return 'OK'
end

local function reap(request, now)
  local model = request.model
  expire_late_jobs()
  for _, lane in ipairs(LANES) do
    each_job(waiting_key(model, lane), last_popped(model, lane), function(job)
      call('HSETNX', job.record, 'popped', now)
      if now - call('HGET', job.record, 'popped') >= POP_GRACE then put_back(job) end
    end)
  end
  if request.owners_too then
    local lost = {}
    each_job(key('leases', model), now, function(job) lost[#lost + 1] = job end)
    lose_owner(lost, now)
    reap_parked(model, now)
    reap_callers(now)
  end
  for _, id in ipairs(call('HKEYS', key('resuming', model))) do -- Somebody may delete a record.
    if call('EXISTS', key('job', id)) == 0 then call('HDEL', key('resuming', model), id) end
  end
  refill_lines(model)
  forget_if_idle(model)
  return true
end

---------------------------------------------------------------------------------------------------

local function register(name, callback, flag)
  redis.register_function({
    function_name = 'tokenspool_' .. name,
    callback = function(keys, args)
      call, known = redis.call, {}
      return callback(keys, args)
    end,
    flags = { flag },
  })
end

local function register_for_workers(name, act)
  register('worker_' .. name, function(_, args)
    local request = cmsgpack.unpack(args[1])
    local answer = cmsgpack.pack(act(request, clock()))
    if not known.faults then return answer end
    table.insert(known.faults, 1, answer)
    return known.faults
  end, 'allow-oom')
end

-- Several calls in one, as a msgpack list of [name, arguments...]: a Python client spends more on
-- a reply of its own for each than Redis spends on the call. A refused one answers {err = ...}.
local function bundle_of(functions)
  return function(_, args)
    local replies = {}
    for index, entry in ipairs(cmsgpack.unpack(args[1])) do
      local name = table.remove(entry, 1)
      local survived, reply = pcall(functions[name], nil, entry)
      if not survived and type(reply) ~= 'table' then reply = { err = tostring(reply) } end
      replies[index] = reply
    end
    return cmsgpack.pack(replies)
  end
end

-- Redis serves nobody else during a bundle, so after some megabytes the client must read by itself.
local function read_stream(_, args)
  known.read = known.read or 0
  if known.read > MAX_BUNDLED_BYTES then return redis.error_reply('UNBUNDLE too much to read') end
  local entries = call('XRANGE', args[1], args[2], args[3])
  for _, entry in ipairs(entries) do known.read = known.read + #entry[2][2] end
  return entries
end

local status, cancel_job, release_job = about_job(), about_job(cancel), about_job(release)

-- At maxmemory Redis refuses a function that has no flag. Only new jobs may be refused.
register('submit', submit)
register('submit_bundle', bundle_of({ tokenspool_submit = submit }))
register('accepting', function() return 'OK' end) -- Redis refuses it whenever it refuses submit.
register('expire', expire_late_jobs, 'allow-oom')
register('migrate', migrate_all, 'allow-oom')
register('renew', renew_caller, 'allow-oom')
register('status', status, 'allow-oom')
register('cancel', cancel_job, 'allow-oom')
register('release', release_job, 'allow-oom')
register('bundle', bundle_of({
  tokenspool_status = status, tokenspool_cancel = cancel_job, tokenspool_release = release_job,
  XRANGE = read_stream,
}), 'allow-oom')
register('overview', overview, 'no-writes')
register('served', served, 'no-writes')
register('version', function() return VERSION end, 'no-writes')

register_for_workers('claim', claim)
register_for_workers('read_part', read_part)
register_for_workers('publish', publish)
register_for_workers('publish_part', publish_part)
register_for_workers('isolate', isolate)
register_for_workers('hand_back', hand_back)
register_for_workers('set_aside', set_aside)
register_for_workers('renew', renew)
register_for_workers('reap', reap)
register_for_workers('drain', drain)
register_for_workers('leave', leave)
