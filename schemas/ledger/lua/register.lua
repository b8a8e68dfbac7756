-- The functions that Redis offers as `tokenspool_<name>`.

local MAX_BUNDLED_BYTES = 4 * 1024 * 1024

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

-- Each takes a msgpack map, answers in msgpack, and is safe to send again after a lost reply. If
-- jobs met with errors (see `Endings.contained`), the reply is an array: that answer, and then each
-- one's id and error.
local function register_for_workers(name, act)
  register('worker_' .. name, function(_, args)
    local request = cmsgpack.unpack(args[1])
    local answer = cmsgpack.pack(act(request, clock()))
    if not known.faults then return answer end
    table.insert(known.faults, 1, answer)
    return known.faults
  end, 'allow-oom')
end

-- Each takes a msgpack map, and answers with one.
local function register_listing(name, act, flag)
  register(name, function(_, args) return cmsgpack.pack(act(cmsgpack.unpack(args[1]), clock())) end, flag)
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

local status = Jobs.about_job()
local cancel_job, release_job = Jobs.about_job(Jobs.cancel), Jobs.about_job(Jobs.release)

-- At maxmemory Redis refuses a function that has no flag. Only new jobs may be refused.
register('submit', Submit.submit)
register('submit_bundle', bundle_of({ tokenspool_submit = Submit.submit }))
register('retry', Jobs.retry)
register_listing('retry_jobs', Listing.retry)
register('accepting', function() return 'OK' end) -- Redis refuses it whenever it refuses submit.
register('expire', Endings.expire_late_jobs, 'allow-oom')
register('migrate', Upkeep.migrate_all, 'allow-oom')
register('renew', Jobs.renew_caller, 'allow-oom')
register('status', status, 'allow-oom')
register('cancel', cancel_job, 'allow-oom')
register('release', release_job, 'allow-oom')
register('bundle', bundle_of({
  tokenspool_status = status, tokenspool_cancel = cancel_job, tokenspool_release = release_job,
  XRANGE = read_stream,
}), 'allow-oom')
register_listing('list_jobs', Listing.list, 'allow-oom')
register_listing('cancel_jobs', Listing.cancel, 'allow-oom')
register('failures', Failures.recent, 'no-writes')
register('usage_days', Tenants.usage_days, 'no-writes')
register('overview', Jobs.overview, 'no-writes')
register('served', Jobs.served, 'no-writes')
register('version', function() return VERSION end, 'no-writes')

register_for_workers('claim', Leases.claim)
register_for_workers('read_part', Leases.read_part)
register_for_workers('publish', Leases.publish)
register_for_workers('publish_part', Leases.publish_part)
register_for_workers('isolate', Leases.isolate)
register_for_workers('hand_back', Leases.hand_back)
register_for_workers('set_aside', Upkeep.set_aside)
register_for_workers('announce', Upkeep.announce)
register_for_workers('renew', Upkeep.renew)
register_for_workers('reap', Upkeep.reap)
register_for_workers('drain', Upkeep.drain)
register_for_workers('leave', Upkeep.leave)
