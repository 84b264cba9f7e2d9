"""Answers a question about a CSV file and a SQL dump with a chart, and then a follow-up.

A model would write the two cells. The chart is saved as chart.png.
"""

import base64
from pathlib import Path

from sandbox import Sandbox, client, data

WHICH_REGION_EARNED_MOST = """
import sqlite3
import matplotlib.pyplot as plt
import pandas as pd

shop = sqlite3.connect(":memory:")
shop.executescript(open("products.sql").read())
sales = pd.read_csv("orders.csv").merge(pd.read_sql("SELECT * FROM products", shop), on="sku")
sales["revenue"] = sales.quantity * sales.price

revenue = sales.pivot_table("revenue", index="region", columns="product", aggfunc="sum")
revenue.plot.bar(stacked=True, rot=0, title="Revenue by region", xlabel="", ylabel="EUR")
plt.show()

totals = revenue.sum(axis="columns")
print(f"{totals.idxmax()} earned most: {totals.max():.2f} EUR")
"""

# The kernel still has `sales` and `totals`.
WHAT_WAS_ITS_BEST_MONTH = """
sales[sales.region == totals.idxmax()].groupby("month").revenue.sum().idxmax()
"""

container = client.containers.create(name="sales", extra_body={"image": "interpreter"})
with Sandbox(container.id) as box:
    box.upload(data / "orders.csv")
    box.upload(data / "products.sql")

    answer = box.python(WHICH_REGION_EARNED_MOST)
    print(answer["stdout"], end="")
    [chart] = [output["url"] for output in answer["outputs"] if output["type"] == "image"]
    Path("chart.png").write_bytes(base64.b64decode(chart.removeprefix("data:image/png;base64,")))

    print("Its best month:", box.python(WHAT_WAS_ITS_BEST_MONTH)["result"])
