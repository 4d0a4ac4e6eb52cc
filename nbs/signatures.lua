-- nbdev spells each type in a signature with its whole module path, which pushes the comments out of sight.
function CodeBlock(block)
  if not block.text:match("^def [%w_]+%(") or block.classes:includes("cell-code") then
    return nil
  end
  block.text = block.text:gsub("[^\n]+", function(line)
    local code, comment = line:match("^(.-)( #.*)$")
    code = (code or line):gsub("([:|%[, >])[%a_][%w_.]*%.(%u)", "%1%2"):gsub("~", "")
    return code .. (comment or "")
  end)
  return block
end
