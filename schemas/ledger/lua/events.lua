-- Celery's events, for Flower. A job's state changes here and not in a Celery task, so it is the
-- ledger that publishes them, as kombu would. No event holds any text of a job.

local Events = {}

local SWITCH = 'tokenspool:events'
local LINGER = 60 * 1000 -- They stay on for this long after the last worker that wanted them.

-- The channel, and a worker in whose name to report what happens in the queue.
local function switch()
  known.events = known.events or call('HMGET', SWITCH, 'channel', 'worker')
  return unpack(known.events)
end

local function publish(subject, kind, worker, event)
  event.type, event.timestamp = subject .. '-' .. kind, clock() / 1000
  event.hostname = 'tokenspool@' .. worker
  local message = cjson.encode({
    body = cjson.encode(event), headers = {},
    ['content-type'] = 'application/json', ['content-encoding'] = 'utf-8',
    properties = { delivery_tag = kind, delivery_info = {} },
  })
  redis.pcall('PUBLISH', switch() .. '/' .. subject .. '.' .. kind, message) -- An ACL may deny it.
end

-- As in a URL, since Flower puts a task's id in URLs. control.py does the same.
local function escaped(text)
  return (text:gsub('[^%w._~-]', function(byte) return string.format('%%%02X', byte:byte()) end))
end

-- `kind` is Celery's: sent, started, retried, succeeded, failed or revoked.
function Events.about_job(kind, id, outcome)
  local channel, any_worker = switch()
  if not channel then return end
  local model, tenant, priority, queue, worker, started = unpack(call('HMGET', key('job', id),
    'model', 'tenant', 'priority', 'lane', 'worker', 'started'))
  local event = { uuid = escaped(id), name = 'tokenspool.job', args = '()' }
  event.kwargs = cjson.encode({ model = model, tenant = tenant or nil, priority = priority or queue })
  if kind == 'succeeded' then
    event.result, event.runtime = outcome, (clock() - started) / 1000
  else
    event.exception = outcome
  end
  publish('task', kind, worker or any_worker, event)
end

-- `channel` is given by a worker that wants events, and is false once it has been told to stop them.
function Events.heartbeat(worker, channel, lease)
  if channel then
    call('HSET', SWITCH, 'channel', channel, 'worker', worker.name)
    call('PEXPIRE', SWITCH, math.max(LINGER, lease))
  elseif channel == false then
    call('DEL', SWITCH)
  end
  if not switch() then return end
  -- Celery takes a worker for dead after twice `freq`, which is then when its lease ends.
  publish('worker', 'heartbeat', worker.name, {
    freq = lease / 2000, active = worker.running, processed = worker.finished, sw_ident = 'tokenspool',
  })
end

function Events.offline(name)
  if switch() then publish('worker', 'offline', name, { active = 0 }) end
end

return Events
