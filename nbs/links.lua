-- The README lies one folder above the notebooks that it links to. nbdev's own links to names point into the site.
function Link(link)
  if link.target:match("blob/main/") then
    return {} -- a link to the source needs a hosted repository
  end
  if quarto.doc.is_format("html") or link.target:match("^%a+:") or link.target:match("^#") then
    return link
  end
  link.target = "nbs/" .. link.target:gsub("^%.?/", ""):gsub("%.html#.*", ".ipynb")
  return link
end
