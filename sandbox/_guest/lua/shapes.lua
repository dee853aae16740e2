-- Recognises the tables that have the same keys, so that an encoder works on those keys only once.
--
-- This returns a function that gives `new_shape(t)` for the first such table, and the same for the
-- others. It gives nil if `fits(key, position)` refuses a key, or once `room` keys are cached.
local room, fits, new_shape = ...

local next = next

-- The cache is a tree with a level for each key. No snippet's table can have these as keys.
local DEPTH, SHAPE = {}, {}
local root = { [DEPTH] = 0 }

return function(t)
  local node = root
  for key in next, t do
    local child = node[key]
    if not child then
      if room <= 0 or not fits(key, node[DEPTH] + 1) then return nil end
      child, room = { [DEPTH] = node[DEPTH] + 1 }, room - 1
      node[key] = child
    end
    node = child
  end
  local shape = node[SHAPE]
  if shape == nil and room > 0 then
    shape, room = new_shape(t), room - node[DEPTH]
    node[SHAPE] = shape
  end
  return shape
end
