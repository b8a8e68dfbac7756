-- Any worker may pop a job, but another can be the better one to run it: the one that last ran the
-- job's AFFINITY key, or one that would not have to preempt other jobs for it. The job is then
-- offered to that worker, once, and goes on waiting as a popped job. The worker that popped it puts
-- it back after a short wait, unless it has been claimed. See worker/delivery/offers.py.

local Routing = {}

local AFFINITY_LIFETIME = 30 * 60 * 1000

local function affinity_key(job)
  return key(owned('affinity', job.tenant), job.model .. SEPARATOR .. job.affinity)
end

function Routing.note_affinity(job, worker)
  local lifetime = math.min(AFFINITY_LIFETIME, limit(job.model, 'retention', DEFAULT_RETENTION))
  call('SET', affinity_key(job), cmsgpack.pack(worker, job.id), 'PX', lifetime)
end

-- A key whose last job has not ended is in use by many at once. It prefers no worker, or they would
-- all pile onto one.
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
local function lower_jobs_wait(model, priority)
  if priority == 'low' then return false end
  local low = Queue.waiting_key(model, 'low')
  return call('EXISTS', low, priority == 'high' and Queue.waiting_key(model, 'normal') or low) > 0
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
-- may preempt jobs of a lower one.
function Routing.offer_elsewhere(request, job)
  local preempting = request.preempting
  if not (job.affinity or preempting) or call('HEXISTS', job.record, 'offered') == 1 then
    return false
  end
  local priority, name = job.queue, preferred_worker(job)
  if name and not is_ready(name) then name = nil end
  local all_full = lower_jobs_wait(job.model, priority)
  if preempting and not all_full then
    if not name or name == request.name then name = worker_with_room(request) end
  end
  if not name or name == request.name then return false end
  local offer = ((preempting or all_full) and priority or 'low') .. ' ' .. job.id
  -- A worker that has died listens no more, though its presence lasts until its lease ends. An ACL
  -- may deny the channel, and then nothing is routed.
  local listeners = tonumber(redis.pcall('PUBLISH', key('offers', name), offer))
  if not listeners or listeners == 0 then return false end
  call('HSET', job.record, 'offered', 1)
  if job.affinity then Routing.note_affinity(job, name) end
  return true
end

return Routing
