-- nbdev links each name that a module defines, and only the public ones have a heading to link to.
local function names_something_internal(link)
  local page, name = link.target:match("(api/.*)%.html#(.*)")
  local file = page and link.content[1].t == "Code" and io.open(quarto.project.directory .. "/" .. page .. ".ipynb")
  if not file then
    return false
  end
  local text = file:read("a"):lower()
  file:close()
  return not text:find("# " .. name .. "\\n", 1, true)
end

-- The README lies one folder above the notebooks that it links to. nbdev's own links to names point into the site.
function Link(link)
  if names_something_internal(link) then
    return link.content
  end
  if link.target:match("blob/main/") then
    return {} -- a link to the source needs a hosted repository
  end
  if quarto.doc.is_format("html") or link.target:match("^%a+:") or link.target:match("^#") then
    return link
  end
  link.target = "nbs/" .. link.target:gsub("^%.?/", ""):gsub("%.html#.*", ".ipynb")
  return link
end

function Image(image)
  if not quarto.doc.is_format("html") then
    image.src, image.attr = "nbs/" .. image.src, pandoc.Attr()
  end
  return image
end
