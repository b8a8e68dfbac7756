-- Which workers may run a job. A worker names its weights as `<fingerprint> in <dtype>`. A started
-- job needs the same, and a pinned one only the fingerprint.

local Weights = {}

local function split_weights(weights)
  local fingerprint, dtype = weights:match('^(.*) in (.-)$')
  return fingerprint or weights, dtype
end

-- A job of format 1 has only the first 16 digits of today's fingerprint.
function Weights.has_weights(worker, needed)
  local own, own_dtype = split_weights(worker.weights)
  local fingerprint, dtype = split_weights(needed)
  if #fingerprint == 16 then own = own:sub(1, 16) end
  return own == fingerprint and (not dtype or own_dtype == dtype)
end

-- With less context than a started job's `length`, a worker would cut the job short.
function Weights.can_run(worker, id, needed)
  local length = tonumber(call('HGET', key('job', id), 'length'))
  return Weights.has_weights(worker, needed) and (length or 0) <= (worker.context or math.huge)
end

-- What a job asks of the worker that claims it. The first claim of a pin decides for all its jobs.
function Weights.weights_needed(job, worker)
  if job.seq > 0 then return call('HGET', job.record, 'weights') end
  if not job.pin then return nil end
  local pin, field = key('pin', job.pin), job.tenant and job.model .. SEPARATOR .. job.tenant or job.model
  call('HSETNX', pin, field, (split_weights(worker.weights)))
  call('PEXPIRE', pin, limit(job.model, 'retention', DEFAULT_RETENTION))
  return call('HGET', pin, field)
end

return Weights
