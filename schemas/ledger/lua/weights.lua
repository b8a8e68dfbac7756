-- Which workers may run a job. A worker names its weights as `<fingerprint> in <dtype>`. A started
-- job needs the same, and a pinned one only the fingerprint.

local Weights = { ANY = '' }

local function split_weights(weights)
  local fingerprint, dtype = weights:match('^(.*) in (.-)$')
  return fingerprint or weights, dtype
end

-- A job of format 1 has only the first 16 digits of today's fingerprint.
function Weights.has_weights(worker, needed)
  if needed == Weights.ANY then return true end
  local own, own_dtype = split_weights(worker.weights)
  local fingerprint, dtype = split_weights(needed)
  if #fingerprint == 16 then own = own:sub(1, 16) end
  return own == fingerprint and (not dtype or own_dtype == dtype)
end

-- Whether the worker has found that it lacks the job's adapter.
function Weights.has_refused(worker, id)
  local refusers = worker.name and call('HGET', key('job', id), 'refusers')
  return refusers and refusers:find(worker.name .. '\n', 1, true) ~= nil
end

-- With less context than a started job's `length`, a worker would cut the job short.
function Weights.can_run(worker, id, needed)
  local length = tonumber(call('HGET', key('job', id), 'length'))
  return Weights.has_weights(worker, needed) and (length or 0) <= (worker.context or math.huge)
    and not Weights.has_refused(worker, id)
end

function Weights.pin_field(job) return job.tenant and job.model .. SEPARATOR .. job.tenant or job.model end

-- What a job asks of the worker that claims it. The first claim of a pin decides for all its jobs.
function Weights.weights_needed(job, worker)
  if job.seq > 0 then return call('HGET', job.record, 'weights') end
  if not job.pin then return nil end
  local pin, field = key('pin', job.pin), Weights.pin_field(job)
  call('HSETNX', pin, field, (split_weights(worker.weights)))
  call('PEXPIRE', pin, limit(job.model, 'retention', DEFAULT_RETENTION))
  return call('HGET', pin, field)
end

return Weights
