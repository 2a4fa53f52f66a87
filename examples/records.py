"""Match the records of two tables, or find the duplicates in one from some labelled pairs.

python examples/records.py                 # two tiny catalogues
python examples/records.py TABLE PAIRS     # a table with ids, and rows of a, b, match
"""

import sys

from fusedindex import link

shop = {"name": ["Arvo AK-210 kettle, white", "Belmar BT 45 toaster", "Corvid CL-900 desk lamp"]}
catalogue = {"title": ["Desk Lamp CL900 (Corvid)", "ARVO Kettle AK210", "Arvo AM300 mixer"]}

links = link(sys.argv[1], pairs=sys.argv[2]) if sys.argv[1:] else link(shop, catalogue)
print(links.to_arrow().slice(0, 20).to_pylist())
