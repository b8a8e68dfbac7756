-- What a producer can ask or do once it has submitted: status, cancel, release and retry; the overview.

local Jobs = {}

-- A function of one id that answers with the status before `act`. Asking is enough to expire a
-- job, so a reader sees it end even if no worker is left.
function Jobs.about_job(act)
  return function(_, args)
    if #args ~= 1 then return redis.error_reply('INVALID expected <id>') end
    local job, now = find(args[1]), clock()
    if not job then return 'unknown' end
    Endings.expire_if_late(job, now)
    local before = job.state
    if act then act(job, now) end
    return before
  end
end

function Jobs.cancel(job, now)
  if job.state == 'done' then return end
  Endings.abort(job, now, 'cancelled')
  -- Only a short cut, which an ACL may deny: the worker also learns when it publishes or renews.
  if job.lease_id then redis.pcall('PUBLISH', key('cancelled', job.model), job.lease_id) end
end

function Jobs.release(job)
  if job.state ~= 'done' then return end
  call('UNLINK', job.record, key('stream', job.id))
  if job.notify then call('ZREM', UNREAD, job.id) end
  if job.failed then Index.remove('failed', job.failed, job.id, job.tenant) end
end

-- Answers `failed` if it has queued the job again, and otherwise with the job's status.
function Jobs.retry(_, args)
  local status = Jobs.about_job()(nil, args)
  local job = status == 'done' and find(args[1])
  if not (job and job.failed) then return status end
  local refusal = Submit.retry(job, clock())
  return refusal and redis.error_reply(refusal) or 'failed'
end

local function describe_queue(model, now)
  local waiting = { takeover = call('HLEN', key('parked', model)), high = 0, normal = 0, low = 0 }
  local summary = { model = model, waiting = waiting }
  summary.running = call('ZCARD', key('leases', model))
  local resuming = {} -- By queue.
  for _, priority in ipairs(call('HVALS', key('resuming', model))) do
    resuming[priority] = (resuming[priority] or 0) + 1
    waiting[priority], waiting.takeover = waiting[priority] - 1, waiting.takeover + 1
  end

  local function add(set, priority)
    local count = call('ZCARD', set)
    waiting[priority] = waiting[priority] + count
    if count == 0 or priority == 'takeover' then return end
    -- Started jobs stand in front, and have no part in the age of the queue.
    for _, id in ipairs(call('ZRANGE', set, 0, resuming[priority] or 0)) do
      local state, submitted = unpack(call('HMGET', key('job', id), 'state', 'submitted'))
      if state == 'queued' then
        summary.oldest = math.max(summary.oldest or 0, now - submitted)
        return
      end
    end
  end
  for _, queue in ipairs(QUEUES) do add(Queue.waiting_key(model, queue), queue) end
  for _, priority in ipairs(PRIORITIES) do add(Queue.backlog_key(model, priority), priority) end
  return summary
end

-- The models that have had a worker within their retention time.
function Jobs.served() return call('ZRANGE', SERVED, clock(), '+inf', 'BYSCORE') end

function Jobs.overview()
  local queues = {}
  for _, model in ipairs(call('SMEMBERS', MODELS)) do
    queues[#queues + 1] = describe_queue(model, clock())
  end
  local workers, loading = live_workers()
  return cmsgpack.pack({ queues = queues, workers = workers, loading = loading })
end

---------------------------------------------------------------------------------------------------
-- Callers
--
-- Some jobs can be read only by the process that sent them, such as a gateway with a request open.
-- It holds a lease on them. If it is killed, they are cancelled and deleted as the lease ends.

function Jobs.renew_caller(_, args)
  local seconds = #args == 2 and tonumber(args[2])
  if not (seconds and seconds > 0 and seconds <= 1e9) then
    return redis.error_reply('INVALID expected <caller> <seconds>')
  end
  call('ZADD', CALLERS, 'XX', clock() + seconds * 1000, args[1])
  return 'OK'
end

function Jobs.reap_callers(now)
  local name = call('ZRANGE', CALLERS, '-inf', now, 'BYSCORE', 'LIMIT', 0, 1)[1]
  if not name then return end
  for _, id in ipairs(call('SPOP', key('caller', name), MAX_REAPED)) do
    local job = Endings.contained(id, find, id)
    if job and job.caller == name then
      Endings.contained(id, Jobs.cancel, job, now)
      Jobs.release(job)
    end
  end
  if call('EXISTS', key('caller', name)) == 0 then call('ZREM', CALLERS, name) end
end

return Jobs
