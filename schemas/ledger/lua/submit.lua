-- Accepting a job, or a failed one again. schemas/submission.py has the same options for Python.

local Submit = {}

local DEFAULT_MAX_QUEUED = 1000000
local MAX_JOB_BYTES = 8 * 1024 * 1024
local MAX_NAME_BYTES = 1024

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

-- Each of these checks an option's text. It returns the value, or nothing and the rule it breaks.

local function name_option(text)
  if is_name(text) then return text end
  return nil, NAME_RULE
end

-- The value is in milliseconds.
local function seconds_option(text)
  local seconds = tonumber(text) or 0
  if seconds > 0 and seconds <= 1e9 then return math.ceil(seconds * 1000) end
  return nil, ' must be a number of seconds, above 0 and at most 1e9'
end

local function priority_option(text)
  local priority = text:lower()
  if priority == 'high' or priority == 'normal' or priority == 'low' then return priority end
  return nil, ' must be high, normal or low'
end

local function tenant_option(text)
  if #text <= 64 and text:find('^[%w][%w._-]*$') then return text end
  return nil, ' must be 1 to 64 letters, digits and ._-, and start with a letter or a digit'
end

local function trace_option(text)
  if is_name(text) and text:find(TRACEPARENT) then return text end
  return nil, ' must be a W3C traceparent'
end

local function format_option(text)
  if tonumber(text) == 1 or tonumber(text) == FORMAT then return tonumber(text) end
  return nil, ' must be 1 or 2'
end

local OPTIONS = {
  PRIORITY = priority_option, EXPIRES = seconds_option, GROUP = name_option, AFFINITY = name_option,
  INTERVAL = seconds_option, PIN = name_option, TRACE = trace_option, NOTIFY = name_option,
  CALLER = name_option, LEASE = seconds_option, FORMAT = format_option, TENANT = tenant_option,
}
-- These are copied into the job's record, under their names in lower case.
local RECORDED = { 'GROUP', 'AFFINITY', 'INTERVAL', 'PIN', 'TRACE', 'NOTIFY', 'CALLER', 'TENANT' }

local function option_names()
  local names = {}
  for name in pairs(OPTIONS) do names[#names + 1] = name end
  table.sort(names)
  return table.concat(names, ', ')
end

-- Returns the options, or nothing and what is wrong with the arguments.
local function read_options(args)
  if #args < 3 or #args % 2 == 0 then
    return nil, 'expected <model> <id> <job>, and then a value after each of: ' .. option_names()
  end
  if not is_name(args[1]) then return nil, 'the model' .. NAME_RULE end
  if args[1]:find('[%z\1-\31]') then return nil, 'the model must hold no control character' end
  if not is_name(args[2]) then return nil, 'the id' .. NAME_RULE end
  local options = { FORMAT = FORMAT }
  for index = 4, #args, 2 do
    local name = args[index]:upper()
    if not OPTIONS[name] then return nil, 'the options are ' .. option_names() end
    local value, rule = OPTIONS[name](args[index + 1])
    if not value then return nil, name .. rule end
    options[name] = value
  end
  if options.LEASE and not options.CALLER then return nil, 'LEASE needs CALLER' end
  options.PRIORITY = options.PRIORITY or Tenants.default_priority(options.TENANT)
  return options
end

-- Answers with a refusal, or counts the job as queued.
local function admit(model, tenant, priority)
  local refusal = Tenants.refusal(tenant, model, priority)
  if refusal then return refusal end
  local tag, most = 'queued:' .. model, limit(model, 'max_queued', DEFAULT_MAX_QUEUED)
  local queued = known[tag] or Index.most_unfinished()
  if queued >= most then
    queued = Queue.count_waiting(model) - call('HLEN', key('resuming', model))
      + call('HLEN', key('parked', model))
    if queued >= most then return 'FULL the queue is at its limit of ' .. queued .. ' jobs' end
  end
  if not known[tag] then call('SADD', MODELS, model) end
  known[tag] = queued + 1
end

local function enqueue(model, id, priority, tenant, group)
  Index.add('unfinished', timestamp(), id, tenant)
  if Queue.has_backlog(model, priority) or Queue.room_in_list(model, priority) <= 0 then
    Queue.join_backlog(model, priority, id, tenant or '', group or '')
  else
    Queue.push(model, priority, id)
  end
end

function Submit.submit(_, args)
  local options, fault = read_options(args)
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
  local refusal = admit(model, options.TENANT, options.PRIORITY)
  if refusal then return redis.error_reply(refusal) end

  local now = clock()
  call('DEL', key('stream', id), key('tokens', id))
  local fields = { 'format', options.FORMAT, 'model', model, 'payload', payload, 'digest', digest,
    'state', 'queued', 'submitted', timestamp(), 'server', server(), 'lane', options.PRIORITY }
  for _, name in ipairs(RECORDED) do
    if options[name] then fields[#fields + 1], fields[#fields + 2] = name:lower(), options[name] end
  end
  if options.EXPIRES then
    fields[#fields + 1], fields[#fields + 2] = 'deadline', now + options.EXPIRES
    call('ZADD', key('deadlines', model), now + options.EXPIRES, id)
  end
  if options.CALLER then call('SADD', key('caller', options.CALLER), id) end
  if options.LEASE then call('ZADD', CALLERS, now + options.LEASE, options.CALLER) end
  call('HSET', record, unpack(fields))
  enqueue(model, id, options.PRIORITY, options.TENANT, options.GROUP)
  Events.about_job('sent', id)
  return 'queued'
end

-- Queues a failed job afresh, with its options but for EXPIRES and CALLER. Or answers with a refusal.
function Submit.retry(job, now)
  local refusal = admit(job.model, job.tenant, job.priority)
  if refusal then return refusal end
  Index.remove('failed', job.failed, job.id, job.tenant)
  if job.notify then call('ZREM', UNREAD, job.id) end
  call('UNLINK', key('stream', job.id), key('tokens', job.id))
  call('PERSIST', job.record)
  call('HDEL', job.record, 'failed', 'code', 'message', 'seq', 'losses', 'notice', 'priority')
  call('HSET', job.record, 'state', 'queued', 'submitted', now, 'server', server(),
    'lane', job.priority, 'retries', (job.retries or 0) + 1)
  enqueue(job.model, job.id, job.priority, job.tenant, call('HGET', job.record, 'group'))
  Events.about_job('retried', job.id)
end

return Submit
