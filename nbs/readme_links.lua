-- The README lies one folder above the notebooks that it links to.
function Link(link)
  if not quarto.doc.is_format("html") and not link.target:match("^%a+:") and not link.target:match("^#") then
    link.target = "nbs/" .. link.target:gsub("^%./", "")
  end
  return link
end
