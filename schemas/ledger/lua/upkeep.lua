-- What workers do on a timer, and as they come and go: renew their leases, and reap others'.

local Upkeep = {}

local POP_GRACE = 0.4 -- Of a lease: how long a popped job may go unclaimed before it is put back.

function Upkeep.set_aside(request)
  local rejected = key('rejected', request.model)
  call('LPUSH', rejected, request.message)
  call('LTRIM', rejected, 0, 99)
  call('PEXPIRE', rejected, limit(request.model, 'retention', DEFAULT_RETENTION))
  return true
end

-- Says that a worker lives. One that is still loading its model says no more than this.
function Upkeep.announce(request, now)
  local worker, lease = request.worker, lease_time(request)
  call('SET', key('worker', worker.name), cmsgpack.pack(worker), 'PX', lease)
  call('ZADD', WORKERS, now + lease, worker.name)
  call('ZREMRANGEBYSCORE', WORKERS, '-inf', now)
  if call('PTTL', WORKERS) < lease then call('PEXPIRE', WORKERS, lease) end
  Events.heartbeat(worker, request.events, lease)
  return true
end

-- Announces a worker, and extends its leases, even lapsed ones that nobody has reaped yet.
-- Answers with the leases that have been lost, and the parked jobs that this worker could run.
function Upkeep.renew(request, now)
  local worker, lease = request.worker, lease_time(request)
  Upkeep.announce(request, now)
  local limits = key('limits', worker.model)
  call('HSET', limits, 'retention', request.retention, 'max_queued', request.max_queued,
    'slots', worker.max_jobs or DEFAULT_SLOTS)
  local remembered = math.max(request.retention, lease)
  call('PEXPIRE', limits, remembered)
  call('ZADD', SERVED, now + remembered, worker.model)
  call('ZREMRANGEBYSCORE', SERVED, '-inf', now)
  if call('PTTL', SERVED) < remembered then call('PEXPIRE', SERVED, remembered) end

  local refused, offered = {}, {}
  for _, entry in ipairs(request.jobs) do
    if Endings.contained(entry[1], Leases.held, unpack(entry)) then
      call('ZADD', key('leases', worker.model), now + lease, entry[1])
    else
      refused[#refused + 1] = entry[2]
    end
  end
  local parked = Queue.some_parked(worker.model)
  for index = 1, #parked, 2 do
    local id, weights = parked[index], parked[index + 1]
    if Weights.can_run(worker, id, weights) then offered[#offered + 1] = id end
  end
  return { refused, offered }
end

-- For a worker that is finishing its jobs before it stops. Answers whether another worker could
-- take them over, and with the started jobs that need these weights and that no worker holds.
function Upkeep.drain(request)
  local has_successor, orphans = false, {}
  for _, worker in ipairs(live_workers()) do
    has_successor = has_successor or (worker.name ~= request.name and worker.ready
      and worker.model == request.model and worker.weights == request.weights
      and (worker.context or 0) >= (request.context or 0))
  end
  for _, kind in ipairs({ 'parked', 'resuming' }) do
    for _, id in ipairs(call('HKEYS', key(kind, request.model))) do
      local weights, seq = unpack(call('HMGET', key('job', id), 'weights', 'seq'))
      if seq and Weights.can_run(request, id, weights) then orphans[#orphans + 1] = id end
    end
  end
  return { has_successor, orphans }
end

function Upkeep.leave(request)
  call('ZREM', WORKERS, request.name)
  call('DEL', key('worker', request.name))
  Events.offline(request.name)
  return true
end

local function reap_parked(model, now)
  local parked = Queue.some_parked(model)
  for index = 1, #parked, 2 do
    local job, weights = Endings.contained(parked[index], find, parked[index]), parked[index + 1]
    if not job then
      call('HDEL', key('parked', model), parked[index])
    else
      Leases.fail_if_unserved(job, weights, now)
    end
  end
end

-- Version 6 could set a job aside in a queue such as `normal@2`. It goes to the front of its own.
local function migrate(model)
  for _, queue in ipairs(QUEUES) do
    local aside = Queue.waiting_key(model, queue .. '@2')
    for _, id in ipairs(call('ZRANGE', aside, 0, -1, 'REV')) do
      local job = find(id)
      if job then Queue.enqueue(job, queue, true) end
    end
    call('UNLINK', aside, Queue.list_key(model, queue) .. SEPARATOR .. '@2')
  end
  Queue.migrate_turns(model)
end

function Upkeep.migrate_all()
  for _, model in ipairs(call('SMEMBERS', MODELS)) do migrate(model) end
  Index.migrate()
  return 'OK'
end

-- Answers with notes of the failures that the worker should log.
function Upkeep.reap(request, now)
  local model, grace = request.model, lease_time(request) * POP_GRACE
  Endings.expire_late_jobs()
  for _, queue in ipairs(QUEUES) do
    Endings.each_job(Queue.waiting_key(model, queue), Queue.last_popped(model, queue), function(job)
      call('HSETNX', job.record, 'popped', now)
      if now - call('HGET', job.record, 'popped') >= grace then Queue.put_back(job) end
    end)
  end
  if request.owners_too then
    local lost = {}
    Endings.each_job(key('leases', model), now, function(job) lost[#lost + 1] = job end)
    Crashes.died_together(lost, now)
  end
  if request.owners_too and not request.only_leases then
    reap_parked(model, now)
    Jobs.reap_callers(now)
  end
  for _, id in ipairs(call('HKEYS', key('resuming', model))) do -- Somebody may delete a record.
    if call('EXISTS', key('job', id)) == 0 then call('HDEL', key('resuming', model), id) end
  end
  Queue.refill_lists(model)
  Endings.forget_if_idle(model)
  return { unlogged = Failures.take_unlogged() }
end

return Upkeep
