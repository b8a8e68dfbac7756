-- A worker's hold on a job: claiming it, publishing its chunks, and handing it back. Each claim has
-- a new lease id, and only calls with the current one count. That fences off a stalled worker.

local Leases = {}

local PART_LIFETIME = 60 * 1000

function Leases.held(id, lease_id)
  local job = find(id)
  return job and job.lease_id == lease_id and job
end

-- Answers with the job, or false if it is not to be had, or true if it was offered to another.
local function claim_one(request, now, id, lease_id, seed)
  local job = find(id)
  if not job or job.model ~= request.model then return false end
  Endings.expire_if_late(job, now)
  if job.state == 'done' or (job.lease_id and job.lease_id ~= lease_id) then return false end

  local is_queued = job.state == 'queued' and job.queue
  if is_queued and request.name and Routing.offer_elsewhere(request, job) then return true end
  if is_queued then job.priority = job.queue end
  if not job.lease_id then
    Queue.dequeue(job)
    local weights = Weights.weights_needed(job, request)
    if weights and not Weights.can_run(request, id, weights) then
      call('HSET', key('parked', job.model), id, weights)
      if is_queued then call('HSET', job.record, 'priority', job.priority) end
      return false
    end
  end
  if job.state == 'queued' then
    call('HSET', job.record, 'owner', lease_id, 'worker', request.name or '', 'weights', request.weights,
      'state', 'running', 'priority', job.priority, 'started', timestamp(), 'seed', seed)
    if job.deadline then call('ZREM', key('deadlines', job.model), id) end
  elseif not job.lease_id then
    call('HSET', job.record, 'owner', lease_id, 'worker', request.name or '', 'weights', request.weights)
  end
  Events.about_job('started', id)
  call('ZADD', key('leases', job.model), now + lease_time(request), id)
  if job.affinity and request.name then Routing.note_affinity(job, request.name) end

  local payload, drawn, submitted, started, first_chunk, size, interval, trace, usage, length, adapter =
    unpack(call('HMGET', job.record, 'payload', 'seed', 'submitted', 'started', 'first_chunk',
      'crowd', 'interval', 'trace', 'usage', 'length', 'adapter'))
  local answer = {
    format = job.format, length = tonumber(length),
    payload = payload, seed = drawn, seq = job.seq, interval = tonumber(interval),
    trace = trace or nil, usage = usage or nil, priority = job.priority or nil,
    tenant = job.tenant or nil, adapters = Adapters.needed(job, adapter),
    tokens = job.seq > 0 and call('GET', key('tokens', id)) or '',
    submitted = tonumber(submitted), queued = started - submitted, elapsed = now - started,
    first_chunk = first_chunk and first_chunk - submitted or nil,
    takeover = job.state == 'running' and not job.lease_id,
    suspect = Crashes.may_be_poison(job),
  }
  if answer.suspect then
    answer.crowd, answer.to_clear = tonumber(size), Crashes.tokens_to_clear(job)
  end
  if #payload > (request.part_bytes or math.huge) then
    answer.payload, answer.incomplete = payload:sub(1, request.part_bytes), true
  end
  return answer
end

-- More of a job that was too large for the answer to its claim.
function Leases.read_part(request)
  local job = Endings.contained(request.id, Leases.held, request.id, request.owner)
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
  local unfinished = Queue.count_waiting(model) + call('ZCARD', key('leases', model))
  return math.ceil(unfinished * slots / math.max(capacity, slots))
end

-- A list with a backlog may be empty for a moment, between a pop and its claim. Jobs that are
-- popped from a lower queue just then must not go ahead.
local function has_higher_backlog(model, priority)
  for _, higher in ipairs(PRIORITIES) do
    if higher == priority then return false end
    if Queue.has_backlog(model, higher) then return true end
  end
end

-- Stops after the job that uses up `request.bytes`, and claims none while higher ones wait. The
-- answers are then fewer than the jobs.
function Leases.claim(request, now)
  local claims, bytes = {}, request.bytes or math.huge
  local must_wait = request.popped_from and has_higher_backlog(request.model, request.popped_from)
  for index, entry in ipairs(must_wait and {} or request.jobs) do
    local job = Endings.contained(entry[1], claim_one, request, now, unpack(entry))
    claims[index] = job
    if type(job) == 'table' then
      bytes = bytes - #job.payload - #job.tokens
      if bytes <= 0 then break end
    end
  end
  Queue.refill_lists(request.model)
  return { claims, fair_share(request.model, request.slots) }
end

-- Answers whether the sender may go on. `length` is the most tokens that the job may come to hold.
-- Only a last chunk has an `ending`: its finish reason, its count of tokens, and any error.
-- Only a first one has an `adapter`.
local function publish_one(now, id, lease_id, seq, chunk, tokens, ending, length, prompt_tokens, adapter)
  local job = Leases.held(id, lease_id)
  if not job then return false end
  if seq <= job.seq then return true end
  local has_gap = seq > job.seq + 1 -- Redis has lost chunks that the worker no longer has.
  if has_gap or (adapter and adapter[1] and not Adapters.begin_with(job, adapter)) then
    Queue.hand_over(job)
    return false
  end
  -- The tokens go first: if that fails, the chunk that reports it can still take this number.
  if not ending then call('APPEND', key('tokens', id), tokens) end
  add_chunk(call, job, seq, chunk)
  if ending then
    Endings.finish(job, now, {
      reason = ending[1], completion_tokens = ending[2], code = ending[3], message = ending[4],
      prompt_tokens = prompt_tokens > 0 and prompt_tokens or nil,
    })
  else
    call('HSET', job.record, 'seq', seq)
    if seq == 1 then
      call('HSET', job.record, 'first_chunk', now, 'length', length, 'prompt_tokens', prompt_tokens)
    end
  end
  return true
end

-- Answers with the ids of the leases that must stop.
function Leases.publish(request, now)
  local refused = {}
  Tenants.counting_together(function()
    for _, entry in ipairs(request.chunks) do
      if not Endings.contained(entry[1], publish_one, now, unpack(entry)) then
        refused[#refused + 1] = entry[2]
      end
    end
  end)
  return refused
end

-- Gathers a chunk that is too large for one call, and publishes it when it is whole. Answers with
-- how many of its bytes are here, which a restart may have made fewer, or false to stop the sender.
local function gather(request, now, id, lease_id, seq, part, ...)
  local gathered, job = key('part:' .. seq, lease_id), Leases.held(id, lease_id)
  if not job or seq <= job.seq then
    call('UNLINK', gathered)
    return job and request.size or false
  end
  local size = call('STRLEN', gathered)
  if size == request.offset then size = call('APPEND', gathered, part) end
  call('PEXPIRE', gathered, PART_LIFETIME)
  if size < request.size then return size end
  local chunk = call('GETDEL', gathered)
  return publish_one(now, id, lease_id, seq, chunk, ...) and size
end

function Leases.publish_part(request, now)
  return Endings.contained(request.part[1], gather, request, now, unpack(request.part))
end

function Leases.isolate(request)
  local job = Leases.held(request.id, request.owner)
  if job then call('HSET', job.record, 'strike_limit', request.strike_limit) end
  return job and true or false
end

-- A worker that may yet take a parked job. One that is loading may have the adapter that others lack.
local function taker_of(job, weights)
  if not known.loading then known.workers, known.loading = live_workers() end
  for _, worker in ipairs(known.workers) do
    if worker.model == job.model and Weights.has_weights(worker, weights)
      and not Weights.has_refused(worker, job.id) then
      return worker
    end
  end
  for _, worker in ipairs(Adapters.refusal_of(job) and known.loading or {}) do
    if worker.model == job.model then return worker end
  end
end

function Leases.fail_if_unserved(job, weights, now)
  if taker_of(job, weights) then return end
  local refusal = Adapters.refusal_of(job)
  if refusal then return Endings.fail(job, now, unpack(refusal)) end
  local who = job.seq > 0 and 'the job' or 'the request or batch of this job'
  local message = who .. ' started on ' .. weights .. ', which no worker has'
  local dtype = weights:match(' in (%w+)$')
  if dtype then message = message .. '; such jobs need those weights and --dtype ' .. dtype end
  Endings.fail(job, now, 'model_changed', message)
end

-- The sender lacks the job's adapter. It is `patient` if other workers may be about to reconnect.
local function pass_on(job, refusal, patient, now)
  local weights = Weights.weights_needed(job, { weights = call('HGET', job.record, 'weights') })
  weights = weights or Weights.ANY
  Adapters.note_refusal(job, refusal)
  Queue.park(job, weights)
  if job.seq == 0 then -- It has not started after all.
    call('HSET', job.record, 'state', 'queued')
    if job.deadline then call('ZADD', key('deadlines', job.model), job.deadline, job.id) end
  end
  local taker = taker_of(job, weights)
  if taker then
    redis.pcall('PUBLISH', key('offers', taker.name), (job.priority or 'low') .. ' ' .. job.id)
  elseif not patient then
    Leases.fail_if_unserved(find(job.id), weights, now)
  end
end

-- Also takes jobs that the sender popped and never claimed.
function Leases.hand_back(request, now)
  local lost = {}
  local function take_back(id, lease_id, crashed, refusal)
    local job = find(id)
    if job and job.lease_id == lease_id then
      if refusal and refusal[1] then
        pass_on(job, refusal, request.patient, now)
      elseif crashed then
        lost[#lost + 1] = job
      else
        Queue.hand_over(job)
      end
    elseif job and job.queue then
      Queue.put_back(job)
    end
  end
  for _, entry in ipairs(request.jobs) do Endings.contained(entry[1], take_back, unpack(entry)) end
  Crashes.died_together(lost, now)
  return true
end

return Leases
